"""The in-process runtime, which needs no server and is not durable."""
