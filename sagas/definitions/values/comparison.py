"""Finds the first difference between two values. A difference names fields, and never values."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any

from pydantic import BaseModel

from sagas.definitions.values.shapes import (
    SEQUENCE_CLASSES,
    SET_CLASSES,
    UNTYPED_SHAPE,
    Shape,
    get_origin_class,
    is_record_class,
)

METADATA_KEY = "__sagas__"

_COLLECTION_CLASSES = (*SEQUENCE_CLASSES, *SET_CLASSES)
_NUMBER_CLASSES = (int, float, Decimal)
_MISSING = object()

type _Children = Iterable[tuple[object, Any, Any, Shape]]
"""The path segment, both values and the shape of each child."""


@dataclass(frozen=True, slots=True)
class Difference:
    """`reason` says what differs at `path`, and gives the fix."""

    reason: str
    path: tuple[object, ...] = ()

    def __str__(self) -> str:
        return ": ".join(filter(None, [".".join(map(str, self.path)), self.reason]))


_CHANGED_VALUE = Difference(
    "it would arrive with a different value; use a type whose JSON preserves it, and remove any "
    "exclude=True, serializer or validator that changes it"
)
_LOST_ITEMS = Difference("some of its items would be merged; remove the duplicates")
_UNKNOWN_KEY = "the type has no such field; correct or remove the key (the fields are: {})"


class _Comparison:
    def find_difference(self, first: Any, second: Any, shape: Shape) -> Difference | None:
        raise NotImplementedError

    def _compare_children(self, children: _Children) -> Difference | None:
        for segment, first, second, shape in children:
            if difference := self.find_difference(first, second, shape):
                return replace(difference, path=(segment, *difference.path))
        return None

    def _compare_items(self, first: Any, second: Any, shape: Shape) -> Difference | None:
        return self._compare_children(
            (index, *items, shape.get_item_shape(index))
            for index, items in enumerate(zip(first, second, strict=True))
        )

    def _compare_values(self, first: Any, second: Any, shape: Shape) -> Difference | None:
        """Compare two mappings of equal length. If their keys differ, pair the keys in order."""
        second_keys = first if first.keys() == second.keys() else second
        return self._compare_children(
            (key, first[key], second[second_key], shape.get_value_shape(second_key))
            for key, second_key in zip(first, second_keys, strict=True)
        )

    def _compare_fields(self, first: Any, second: Any, shape: Shape) -> Difference | None:
        return self._compare_children(
            (name, getattr(first, name, _MISSING), getattr(second, name, _MISSING), field_shape)
            for name, field_shape in shape.get_record(type(first)).fields.items()
        )


@dataclass(frozen=True, slots=True)
class Conversion(_Comparison):
    """Finds what validation discarded when it converted the first value to the second.

    Attributes:
        is_json_input: Whether the first value is JSON that was written without the annotation.
    """

    is_json_input: bool = False

    def find_difference(self, first: Any, second: Any, shape: Shape) -> Difference | None:
        if first is second or shape.has_input_validator or (shape.is_simple and first == second):
            return None
        if is_record_class(type(second)):
            return self._compare_record(first, second, shape)
        if isinstance(first, Mapping) and isinstance(second, Mapping):
            if len(first) == len(second):
                return self._compare_values(first, second, shape)
            if "typed-dict" in shape.types and not shape.has_validator:
                names = ", ".join(shape.typed_dict_keys)
                keys = [key for key in first if key not in second]
                return Difference(_UNKNOWN_KEY.format(names), (keys[0],)) if keys else None
            return None if shape.has_validator else _LOST_ITEMS
        if isinstance(first, _COLLECTION_CLASSES) and isinstance(second, _COLLECTION_CLASSES):
            if len(first) != len(second):
                return None if shape.has_validator or self.is_json_input else _LOST_ITEMS
            if not isinstance(second, SET_CLASSES):
                return self._compare_items(first, second, shape)
            # A set has no order to pair its members by, so each item must match any member.
            item_shape = shape.get_item_shape(0)
            for index, item in enumerate(first if item_shape.record_classes else ()):
                find_difference = partial(self.find_difference, item, shape=item_shape)
                if isinstance(item, Mapping) and all(map(find_difference, second)):
                    return self._compare_children([(index, item, next(iter(second)), item_shape)])
            return None
        if shape.has_validator or self.is_json_input or _is_lossless_conversion(first, second):
            return None
        return _describe_class_change(first, second)

    def _compare_record(self, first: Any, second: Any, shape: Shape) -> Difference | None:
        record = shape.get_record(type(second))
        if is_record_class(type(first)):
            is_same_class = get_origin_class(type(first)) is get_origin_class(type(second))
            is_allowed = is_same_class or shape.has_validator
            return None if is_allowed else _describe_class_change(first, second)
        if record.is_root_model:
            return self.find_difference(first, second.root, record.fields["root"])
        if not isinstance(first, Mapping):
            return None
        if type(second) in shape.ambiguous_classes and METADATA_KEY not in first:
            names = " and ".join(sorted(cls.__name__ for cls in shape.ambiguous_classes))
            return Difference(
                f"{names} have the same fields; name the class with the key "
                f'"{METADATA_KEY}": {{"class": "{type(second).__qualname__}"}}, or add a '
                "discriminator field to each class"
                if self.is_json_input
                else f"{names} have the same fields; pass an instance instead of a dict"
            )
        for key in () if record.accepts_any_key else first:
            if key not in record.names_by_key and key != METADATA_KEY:
                return Difference(_UNKNOWN_KEY.format(", ".join(record.fields)), (key,))
        return (
            None
            if record.has_input_validator
            else self._compare_children(
                (key, item, getattr(second, name), record.fields[name])
                for key, item in first.items()
                if (name := record.names_by_key.get(key) or "") in record.fields
                # A validator of the record may have assigned any value to its fields.
                and (isinstance(item, Mapping | list) or not shape.has_validator)
            )
        )


@dataclass(frozen=True, slots=True)
class Equality(_Comparison):
    """Finds a difference in class or value. Set order, NaN and private attributes are none.

    Attributes:
        is_round_trip: Whether the second value is the first after a JSON round trip. A lossless
            conversion to the annotated type, and the JSON form under `Any`, are then allowed.
        compares_set_fields: Whether the `model_fields_set` of two models must be the same.
    """

    is_round_trip: bool
    compares_set_fields: bool

    def find_difference(self, first: Any, second: Any, shape: Shape) -> Difference | None:
        if first is second or (shape.is_simple and first == second):
            return None
        if self.is_round_trip and (shape.is_untyped_value(first) or isinstance(first, Iterator)):
            return None
        cls = type(first)
        if cls is not type(second) and get_origin_class(cls) is not get_origin_class(type(second)):
            # A dataclass field or a default was not validated before, so it is converted now.
            is_converted = shape.has_validator and len(shape.nodes) == 1
            is_annotated = cls in shape.classes and not is_converted
            if not self.is_round_trip or is_annotated or is_record_class(cls):
                return _describe_class_change(first, second)
            if isinstance(first, Mapping) and is_record_class(type(second)):
                return Conversion().find_difference(first, second, shape)
            if not any(
                isinstance(first, classes) and isinstance(second, classes)
                for classes in (Mapping, _COLLECTION_CLASSES)
            ):
                is_lossless = _is_lossless_conversion(first, second) and (
                    not shape.is_custom
                    or (first.value if isinstance(first, Enum) else first) in (second, str(second))
                )
                return None if is_lossless else _describe_class_change(first, second)
        if is_record_class(cls):
            return self._compare_records(first, second, shape)
        if not isinstance(first, (Mapping, *_COLLECTION_CLASSES)):
            return None if self._are_equal_scalars(first, second) else _CHANGED_VALUE
        if len(first) != len(second):
            return _CHANGED_VALUE
        if isinstance(first, Mapping):
            return self._compare_members(
                first.keys(), second.keys(), shape.key_shape
            ) or self._compare_values(first, second, shape)
        if isinstance(first, SET_CLASSES) or isinstance(second, SET_CLASSES):
            return self._compare_members(first, second, shape.get_item_shape(0))
        return self._compare_items(first, second, shape)

    def _compare_records(self, first: Any, second: Any, shape: Shape) -> Difference | None:
        record = shape.get_record(type(first))
        has_equal_fields = record.is_flat and vars(first) == vars(second)
        difference = None if has_equal_fields else self._compare_fields(first, second, shape)
        if difference or not isinstance(first, BaseModel):
            return difference
        if self.compares_set_fields and not shape.has_serializer:
            names = second.model_fields_set - first.model_fields_set
            if not self.is_round_trip:
                names |= first.model_fields_set - second.model_fields_set
            if names and not record.is_root_model:
                return Difference("it is unset, but would arrive as set; set it", (min(names),))
        return self.find_difference(first.model_extra, second.model_extra, UNTYPED_SHAPE)

    def _compare_members(
        self, first: Collection[Any], second: Collection[Any], shape: Shape
    ) -> Difference | None:
        """Compare two collections of equal length in any order."""
        if (shape.is_simple and first == second) or (self.is_round_trip and shape.is_untyped):
            return None
        # NaN and converted members have no equal counterpart, so they need a linear search.
        is_indexed = isinstance(first, Set) and isinstance(second, Set)
        counterparts = {member: member for member in second} if is_indexed else {}
        unmatched = [member for member in second if not is_indexed or member not in first]
        for member in first:
            if is_indexed and member in counterparts:
                if difference := self.find_difference(member, counterparts[member], shape):
                    return difference
                continue
            for index, candidate in enumerate(unmatched):
                if not self.find_difference(member, candidate, shape):
                    del unmatched[index]
                    break
            else:
                return _CHANGED_VALUE
        return None

    def _are_equal_scalars(self, first: Any, second: Any) -> bool:
        if isinstance(first, (*_NUMBER_CLASSES, complex, datetime)):
            # `==` is False for NaN, and across time zones for a time that occurs twice.
            return str(first) == str(second) or bool(first == second)
        cls: Any = type(first)
        if cls.__eq__ is object.__eq__:
            attributes = getattr(first, "__dict__", None)
            if attributes is None or isinstance(first, Enum):
                return self.is_round_trip and attributes is None
            return not self.find_difference(
                _get_public_attributes(first), _get_public_attributes(second), Shape([], {})
            ) and (self.is_round_trip or attributes == vars(second))
        result = first == second
        # The result for an array is an array of booleans.
        return bool(result.all() if hasattr(result, "all") else result)


def _get_public_attributes(value: object) -> dict[str, Any]:
    return {name: item for name, item in vars(value).items() if not name.startswith("_")}


def _is_lossless_conversion(first: Any, second: Any) -> bool:
    if isinstance(first, _NUMBER_CLASSES) and isinstance(second, _NUMBER_CLASSES):
        is_nan = first != first and second != second
        return bool(first == second or is_nan or _are_equal_decimals(first, second))
    if isinstance(first, str) and isinstance(second, bytes):
        return first.encode() == second
    if isinstance(first, bytes) and isinstance(second, str):
        return first == second.encode()
    return second is not None and not (isinstance(first, float) and isinstance(second, str))


def _are_equal_decimals(first: Any, second: Any) -> bool:
    """Return whether a `Decimal` has the digits that a `float` prints, as for 0.1."""
    is_mixed = {type(first), type(second)} == {Decimal, float}
    return is_mixed and Decimal(str(first)) == Decimal(str(second))


def _describe_class_change(first: object, second: object) -> Difference:
    sent_name, received_name = type(first).__name__, type(second).__name__
    if sent_name == received_name:
        return _CHANGED_VALUE
    return Difference(
        f"a value of type {sent_name} would arrive as {received_name}; pass a value of the "
        f"annotated type, annotate it as {sent_name}, or add a discriminator field to its union"
    )
