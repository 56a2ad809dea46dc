"""The steps of the example sagas. They write to a real database."""
