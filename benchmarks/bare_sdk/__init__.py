"""Scripts that import only the SDK, and make the requests of a `sagas` command."""
