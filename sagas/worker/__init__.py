"""Serving sagas on a Temporal worker, and replaying their histories."""
