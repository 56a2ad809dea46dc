"""The implementations of the engine's `Runtime` protocol."""
