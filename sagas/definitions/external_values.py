"""Serialization of the values of an external step, which the application's converter reads.

The engine handles only JSON. A payload that is not plain JSON, such as a protobuf message, is
therefore represented by an envelope: a JSON object with its metadata and its data.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol

from pydantic_core import from_json, to_json

from sagas.definitions.errors import DefinitionError, InvalidValue
from sagas.definitions.serialization import NULL, Json, RuleCheck, Signature, ValueType

ENVELOPE_PREFIX = b'{"__sagas_payload__":'
_JSON_ENCODINGS = (b"json/plain", b"json/protobuf")
_TRANSFER_TYPE_ATTRIBUTE = "__temporal_transfer_type_converter"


class ValueConverter(Protocol):
    """A runtime's access to the application's payload converter. Its methods may raise anything."""

    @property
    def is_custom(self) -> bool:
        """Whether it may differ from the SDK's converters for a type that pydantic supports."""

    def serialize_value(self, value: object) -> Json: ...

    def deserialize_value(self, data: Json, annotation: Any) -> Any: ...


active_converter: ContextVar[ValueConverter | None] = ContextVar("sagas.converter", default=None)


def build_envelope(metadata: Mapping[str, bytes], data: bytes) -> Json:
    fields = {key: metadata[key].decode("latin-1") for key in sorted(metadata)}
    return b"%b%b}" % (ENVELOPE_PREFIX, to_json([fields, b64encode(data).decode()]))


def parse_envelope(data: Json) -> tuple[dict[str, bytes], bytes] | None:
    """Return the metadata and the data of the envelope `data`, or `None` for other JSON."""
    if data.startswith(ENVELOPE_PREFIX):
        with suppress(ValueError, TypeError, AttributeError):
            ((fields, text),) = from_json(data).values()
            return {key: value.encode("latin-1") for key, value in fields.items()}, b64decode(text)
    return None


class ExternalValueType(ValueType):
    """Uses the converter if it is custom, or if pydantic does not support the annotation."""

    def __init__(self, annotation: Any, label: str) -> None:
        self._requires_converter = hasattr(annotation, _TRANSFER_TYPE_ATTRIBUTE)
        try:
            super().__init__(annotation, label, is_external=True)
            self._has_json_schema = True
        except DefinitionError:
            super().__init__(Any, label, is_external=True)
            self.annotation, self._has_json_schema = annotation, False
            self._requires_converter = True

    def serialize(self, value: object, uses_rule: RuleCheck | None = None) -> Json:
        is_required = self._requires_converter or (
            self.annotation is Any and _is_protobuf_class(type(value))
        )
        if is_required or self._prefers_converter():
            try:
                return self._serialize_with_converter(self._validate_value(value))
            except InvalidValue:
                if is_required:
                    raise
        data = super().serialize(value, uses_rule)
        if data.startswith(ENVELOPE_PREFIX):
            raise InvalidValue(f"{self.label} has the reserved key __sagas_payload__; rename it")
        return data

    def deserialize(self, data: Json) -> Any:
        envelope = parse_envelope(data)
        is_json = envelope is None or envelope[0].get("encoding") in _JSON_ENCODINGS
        is_untyped_payload = envelope is not None and self.annotation is Any
        if (
            self._requires_converter
            or self._prefers_converter()
            or is_untyped_payload
            or not is_json
        ):
            try:
                return self._deserialize_with_converter(data)
            except InvalidValue:
                if not (is_json and self._has_json_schema):
                    raise
        return super().deserialize(envelope[1] if envelope else data)

    def deserialize_input(self, data: Json) -> Any:
        if self._requires_converter or data.startswith(ENVELOPE_PREFIX):
            return self.deserialize(data)
        return super().deserialize_input(data)

    def replace_aliases(self, data: Json) -> Json:
        if (
            self._requires_converter
            or self._prefers_converter()
            or data.startswith(ENVELOPE_PREFIX)
        ):
            return data
        return super().replace_aliases(data)

    def _prefers_converter(self) -> bool:
        converter = active_converter.get()
        return bool(converter and converter.is_custom) and self.annotation is not bytes

    def _serialize_with_converter(self, value: object) -> Json:
        converter = active_converter.get()
        try:
            assert converter
            data = converter.serialize_value(value)
        except Exception as error:
            raise self._build_converter_error("serialize", error) from None
        received = self._deserialize_with_converter(data)
        if not _may_be_equal(value, received, self._deserialize_with_converter(data)):
            raise InvalidValue(
                f"{self.label} would not arrive unchanged: the client's data converter restores it "
                f"as a different {type(received).__qualname__}; correct the annotation"
            )
        return data

    def _deserialize_with_converter(self, data: Json) -> Any:
        annotation, converter = self.annotation, active_converter.get()
        try:
            if _is_protobuf_class(annotation) and data != NULL and not parse_envelope(data):
                from google.protobuf.json_format import Parse

                return Parse(data, annotation())  # An operator's `resolve` sends plain JSON.
            assert converter
            value = converter.deserialize_value(data, annotation)
        except Exception as error:
            raise self._build_converter_error("deserialize", error) from None
        if self._has_json_schema:
            return self._validate_value(value)
        # Temporal's sandbox may have a second copy of the class, so names are compared.
        class_names = [cls.__qualname__ for cls in type(value).__mro__]
        if _is_concrete_class(annotation) and annotation.__qualname__ not in class_names:
            raise InvalidValue(
                f"{self.label} is invalid: expected {annotation.__qualname__}, got {class_names[0]}"
            )
        return value

    def _build_converter_error(self, verb: str, error: Exception) -> InvalidValue:
        # The exception's message may contain the value.
        return InvalidValue(
            f"{self.label} is annotated {self.annotation!r}, and the client's data converter "
            f"cannot {verb} it ({type(error).__name__}); connect with a data_converter that "
            "supports it"
        )


class ExternalSignature(Signature):
    """The serializers of an external step."""

    def _create_value_type(self, annotation: Any, label: str) -> ValueType:
        return ExternalValueType(annotation, label)


def _may_be_equal(sent: object, received: object, received_again: object) -> bool:
    """Return False if the classes or the values differ. Many classes cannot compare values."""
    if type(sent) is not type(received):
        return type(sent).__qualname__ == type(received).__qualname__
    with suppress(Exception):  # The comparison of two arrays has no truth value.
        return bool(sent == received or received != received_again)
    return True


def _is_protobuf_class(annotation: object) -> bool:
    return isinstance(annotation, type) and hasattr(annotation, "SerializeToString")


def _is_concrete_class(annotation: object) -> bool:
    return isinstance(annotation, type) and not getattr(annotation, "_is_protocol", False)
