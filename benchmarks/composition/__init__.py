"""Benchmarks of child sagas and `continue_as_new`, beside hand-written workflows."""
