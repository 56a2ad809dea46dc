"""Application modules that run both in the SDK's sandbox and in a saga."""
