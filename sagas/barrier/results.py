"""Serializes an action's result as JSON, so that a duplicate call returns an equal value."""

from functools import lru_cache
from types import NoneType
from typing import Any

from sqlalchemy import Result

from sagas.definitions.errors import InvalidValue
from sagas.definitions.serialization import NULL, Json, ValueType


def serialize_result(result_type: Any, result: object) -> Json:
    """Serialize `result`. If `result_type` is `Any`, it must survive a JSON round trip."""
    # `lambda: tx.execute(...)` returns a cursor incidentally, so a cursor is stored as null.
    if result_type in (None, NoneType) or (result_type is Any and isinstance(result, Result)):
        return NULL
    result_json = _get_value_type(result_type).serialize(result)
    if result_type is Any and deserialize_result(result_type, result_json) != result:
        raise InvalidValue(
            f"barrier: fn returned a value of type {type(result).__name__}, which a duplicate call "
            "would receive as untyped JSON data; specify its type with returns=, or discard it "
            "with returns=None"
        )
    return result_json


def deserialize_result(result_type: Any, result_json: Json) -> Any:
    """Deserialize `result_json` as `result_type`. A `result_type` of `None` discards it."""
    if result_type in (None, NoneType):
        return None
    return _get_value_type(result_type).deserialize(result_json)


@lru_cache(maxsize=1024)
def _get_value_type(result_type: Any) -> ValueType:
    return ValueType(result_type, "the barrier's result")
