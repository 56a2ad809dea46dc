"""The Temporal runtime: a saga is a workflow, and a step or compensation is an activity."""
