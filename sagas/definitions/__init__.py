"""Declarations of steps, sagas, signals and resources, and the types that callers receive."""
