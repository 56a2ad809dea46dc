"""The example sagas. Run a worker for one with `sagas worker workers.orders`."""
