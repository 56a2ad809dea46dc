"""Application of an operator command, such as `retry` or `cancel`, to one or more sagas."""
