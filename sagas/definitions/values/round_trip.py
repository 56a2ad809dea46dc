"""Finds JSON that deserializes to an equal value, by deserializing each candidate."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from sagas.definitions.values import metadata
from sagas.definitions.values.comparison import METADATA_KEY, Conversion, Difference, Equality
from sagas.definitions.values.metadata import METADATA_PREFIX
from sagas.definitions.values.nested_records import Layout, build_layout
from sagas.definitions.values.shapes import build_shape, build_type_adapter

_UNSET_PREFIX = b"," + METADATA_PREFIX + b'{"unset":'
# Shorter JSON cannot contain an integer with more digits than the parser accepts.
_MAX_UNCHECKED_BYTES = 4_300


class RoundTrip:
    """The round-trip check of `annotation`, whose adapter is `adapter`.

    With `is_external`, the JSON cannot have metadata, so it is only checked.
    """

    def __init__(self, annotation: Any, adapter: TypeAdapter[Any], *, is_external: bool) -> None:
        self._annotation, self._adapter, self._is_external = annotation, adapter, is_external
        self._validator = adapter.validator
        self.shape = shape = build_shape(adapter)
        self._equality = Equality(is_round_trip=True, compares_set_fields=not is_external)
        self._is_lossless = shape.is_lossless and not is_external
        self._is_plain_data = shape.is_plain_data
        self._flat_class: type | None = None
        if len(shape.nodes) == len(shape.record_classes) == 1 and not shape.is_custom:
            is_flat = shape.get_record(shape.record_classes[0]).is_flat
            self._flat_class = shape.record_classes[0] if is_flat else None

    def encode_value(self, value: Any, validated: Any, plain: bytes | None) -> bytes | Difference:
        """Return JSON that restores `value`, or what would differ.

        Args:
            value: The value to send.
            validated: `value` after validation.
            plain: pydantic's JSON of `validated`, or `None` if it cannot serialize it.
        """
        if plain and plain.find(METADATA_PREFIX) >= 0:
            return Difference(f"it has the reserved key {METADATA_KEY}; rename the key")
        # Validators, serializers and `__eq__` are user code, which may raise any exception.
        try:
            if plain and (data := self._encode_without_traversal(value, validated, plain)):
                return data
        except Exception:
            pass  # The traversal finds the field.
        try:
            return self._encode_with_traversal(value, validated, plain)
        except Exception as error:
            # The exception's message may contain the value.
            return Difference(
                f"its JSON round trip raised {type(error).__name__}; annotate each of its parts "
                "with a type that pydantic supports"
            )

    def decode_json(self, data: bytes) -> Any:
        """Return the value of `data`. Raise `ValidationError` or `ValueError` if it is invalid."""
        if data.find(METADATA_PREFIX) < 0:
            return self._validator.validate_json(data, by_name=True)
        if self._flat_class and data.count(METADATA_PREFIX) == 1:
            fields, _, unset_fields = data.partition(_UNSET_PREFIX)
            with suppress(ValueError, TypeError, AttributeError):
                names = from_json(unset_fields[:-2])
                value = self._validator.validate_json(fields + b"}", by_name=True)
                value.__pydantic_fields_set__.difference_update(names)
                return value
        tree = from_json(data)
        if self._layout:
            with suppress(Exception):  # The general traversal reports the error.
                value = self._validator.validate_json(data, by_name=True)
                if self._layout.restore_unset_fields(value, tree) == data.count(METADATA_PREFIX):
                    return value
        return metadata.deserialize_tree(self._adapter, tree, self.shape)

    def replace_aliases(self, data: bytes) -> bytes:
        """Return the external JSON `data` with field names in place of serialization aliases."""
        if self._is_plain_data:
            return data
        return to_json(metadata.replace_aliases(from_json(data), self.shape))

    @cached_property
    def _layout(self) -> Layout | None:
        return None if self._is_external else build_layout(self.shape)

    @cached_property
    def _default_adapter(self) -> TypeAdapter[Any]:
        return build_type_adapter(self._annotation, None)

    def _encode_without_traversal(self, value: Any, validated: Any, plain: bytes) -> bytes | None:
        """Return the JSON of `value` if its type lets `==` prove that it is restored."""
        if self._is_lossless and len(plain) < _MAX_UNCHECKED_BYTES:
            return plain if validated is value or validated == value else None
        if self._is_plain_data:
            return plain if self._validator.validate_json(plain) == value else None
        if type(value) is not self._flat_class:
            if self._layout is None:
                return None
            received, tree = self._validator.validate_json(plain, by_name=True), from_json(plain)
            return to_json(tree) if self._layout.add_unset_fields(value, received, tree) else plain
        received = self._validator.validate_json(plain, by_name=True)
        if received.__dict__ != value.__dict__:
            return None
        unset_fields = metadata.get_unset_fields(value)
        if self._is_external or not unset_fields:
            return plain
        return (
            b"%b%b%b}}" % (plain[:-1], _UNSET_PREFIX, to_json(unset_fields)) if plain[2:] else None
        )

    def _encode_with_traversal(
        self, value: Any, validated: Any, plain: bytes | None
    ) -> bytes | Difference:
        if difference := Conversion().find_difference(value, validated, self.shape):
            return difference
        if self._is_external:
            assert plain
            # The receiver's type may expect serialization aliases that this annotation cannot read.
            return self._find_difference(validated, self.replace_aliases(plain)) or plain
        tree = from_json(plain) if plain else metadata.dump_tree(self._adapter, validated)
        for data in self._iterate_candidates(validated, tree, plain):
            if not (difference := self._find_difference(validated, data)):
                return data
        assert difference
        # `LOSSLESS` also applies to the output of a model's own serializers, so it encodes a field
        # such as `Base64Bytes` twice.
        with suppress(ValueError):
            tree = metadata.dump_tree(self._default_adapter, validated)
            for data in self._iterate_candidates(validated, tree, None):
                if not self._find_difference(validated, data):
                    return data
        return difference

    def _iterate_candidates(
        self, value: object, tree: metadata.Tree, plain: bytes | None
    ) -> Iterator[bytes]:
        """Yield `tree` with unset fields only, then with classes too. `plain` is its JSON."""
        for names_classes in (False, True):
            extended = metadata.add_metadata(value, tree, self.shape, names_classes=names_classes)
            yield plain if plain and extended == tree else to_json(extended)

    def _find_difference(self, value: object, data: bytes) -> Difference | None:
        try:
            received = self.decode_json(data)
        except ValidationError as error:
            detail = error.errors(include_url=False)[0]
            fix = "pass a value whose JSON is valid for its annotation"
            return Difference(f"{detail['msg']}; {fix}", detail["loc"])
        except metadata.MetadataError as error:
            return Difference(str(error))
        return self._equality.find_difference(value, received, self.shape)
