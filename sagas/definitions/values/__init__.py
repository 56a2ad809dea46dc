"""The parts of `serialization.ValueType`. Each module imports only from the rows above it.

- `shapes`: what an annotation accepts at each position of a value, read from pydantic's schema.
- `comparison`: the first difference between two values.
- `metadata`: the `__sagas__` key, which stores what pydantic's JSON omits.
- `nested_records`: a faster round trip for annotations without unions or custom code.
- `round_trip`: the choice of JSON that restores a value.
"""
