"""The code that runs inside a workflow."""
