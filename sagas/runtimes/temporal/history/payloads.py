"""Conversion between JSON and Temporal payloads, bypassing the application's payload converter."""

import inspect
from base64 import urlsafe_b64decode
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json, to_json
from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import (
    DataConverter,
    DefaultPayloadConverter,
    PayloadConverter,
)

from sagas.definitions.errors import NeedsCodec, Unreachable
from sagas.definitions.external_values import ENVELOPE_PREFIX, build_envelope, parse_envelope
from sagas.definitions.serialization import NULL, Json

_PLAIN_ENCODINGS = (
    b"json/plain",
    b"json/protobuf",
    b"binary/null",
    b"binary/plain",
    b"binary/protobuf",
)


@dataclass(slots=True)
class StoredPayloads:
    """Payloads of a history, decoded on demand. Without a `converter` they are already decoded.

    `payloads` is a whole sequence as Temporal stores it, because a codec may merge its elements.
    """

    converter: DataConverter | None
    payloads: Sequence[Payload]
    is_external: bool = False
    """Whether they are the arguments or the result of an external step."""

    async def decode_json(self) -> list[Json]:
        """Return the JSON of each value. Raise as `decode_payloads`."""
        payloads = self.payloads
        if self.converter:
            payloads = await decode_payloads(self.converter, payloads)
            for payload in payloads:
                _require_known_encoding(self.converter, payload)
        extract = extract_external_json if self.is_external else extract_json
        return [extract(RawValue(payload)) for payload in payloads]

    async def split_last_value(self) -> tuple[StoredPayloads, Json]:
        """Return the values before the last one, and the JSON of the last one."""
        converter = self.converter
        if (
            converter
            and not converter.payload_codec
            and (converter.external_storage or all(map(_is_inline_json, self.payloads)))
        ):
            # The other values may be large, so they are not retrieved or copied until needed.
            (last,) = await StoredPayloads(converter, self.payloads[-1:]).decode_json()
            return StoredPayloads(converter, self.payloads[:-1]), last
        *others, last = await self.decode_json()
        return StoredPayloads(None, [wrap_json(data).payload for data in others]), last


@dataclass(frozen=True, slots=True)
class ContextualConverter:
    """The `ValueConverter` that uses the payload converter of the current workflow or activity."""

    is_custom: bool

    def serialize_value(self, value: object) -> Json:
        return extract_external_json(RawValue(self._get_converter().to_payload(value)))

    def deserialize_value(self, data: Json, annotation: Any) -> Any:
        if data == NULL:
            return None
        hint: Any = None if annotation is Any else annotation
        return self._get_converter().from_payloads([wrap_external_json(data).payload], [hint])[0]

    def _get_converter(self) -> PayloadConverter:
        return (
            activity.payload_converter() if activity.in_activity() else workflow.payload_converter()
        )


class _RawPayloadConverter(PayloadConverter):
    """Returns payloads unchanged. `RawValue` hints would require their number in advance."""

    def to_payloads(self, values: Sequence[Any]) -> list[Payload]:
        return list(values)

    def from_payloads(
        self, payloads: Sequence[Payload], type_hints: list[type] | None = None
    ) -> list[Any]:
        return list(payloads)


async def decode_payloads(converter: DataConverter, payloads: Sequence[Payload]) -> list[Payload]:
    """Retrieve `payloads` from the external storage, and apply the codec.

    Raises:
        NeedsCodec: The storage driver is missing, or the codec cannot decode them.
        Unreachable: The storage driver failed.
    """
    is_identity = converter.payload_codec is None and converter.external_storage is None
    if not payloads or (is_identity and all(map(_is_inline_json, payloads))):
        return list(payloads)
    try:
        return await replace(converter, payload_converter_class=_RawPayloadConverter).decode(
            payloads
        )
    except Exception as error:
        raise _convert_decode_error(converter, error) from error


def _is_inline_json(payload: Payload) -> bool:
    return payload.metadata.get("encoding") == b"json/plain" and not payload.external_payloads


def _convert_decode_error(converter: DataConverter, error: Exception) -> Exception:
    # The SDK does not export this class. A codec with the wrong key may raise any exception.
    if type(error).__name__ != "ExternalStorageError":
        return NeedsCodec(
            f"the payload codec raised {type(error).__name__}; "
            "connect with the application's payload codec and its key"
        )
    if converter.external_storage is None:
        return NeedsCodec(
            "the saga's payloads are in external storage; "
            "connect with the application's data converter, which has the storage driver"
        )
    return Unreachable(
        f"a payload was not retrieved from external storage ({error.__cause__ or error!r:.200}); "
        "check that the storage driver is the application's, and can reach its store"
    )


def _require_known_encoding(converter: DataConverter, payload: Payload) -> None:
    """Raise `NeedsCodec` unless the SDK or the application's payload converter reads `payload`."""
    if (encoding := payload.metadata.get("encoding", b"")) in _PLAIN_ENCODINGS:
        return
    try:
        converter.payload_converter.from_payload(payload)
    except KeyError:
        raise NeedsCodec(
            f"the saga's payloads are encoded as {encoding.decode(errors='replace')!r}; "
            "connect with the application's payload codec"
        ) from None
    except Exception:
        return  # The converter has the encoding, but needs a type hint.


def has_custom_payload_converter(converter: DataConverter | None) -> bool:
    standard_classes = (DefaultPayloadConverter, PydanticPayloadConverter)
    return converter is not None and converter.payload_converter_class not in standard_classes


def wrap_json(data: Json) -> RawValue:
    """Return `data` as a payload, which every payload converter passes through unchanged."""
    payload = Payload(data=data)
    payload.metadata["encoding"] = b"json/plain"  # The constructor copies a map in Python.
    return RawValue(payload)


def wrap_bytes(data: Json) -> RawValue:
    """Return the serialized `bytes` value `data` in the encoding that Temporal uses for bytes."""
    value = urlsafe_b64decode(from_json(data))
    return RawValue(Payload(metadata={"encoding": b"binary/plain"}, data=value))


def extract_json(value: object) -> Json:
    """Return the JSON of a payload."""
    # The SDK ignores `RawValue` annotations when a call has fewer arguments than parameters.
    if not isinstance(value, RawValue):
        return to_json(value)
    encoding, data = value.payload.metadata.get("encoding"), value.payload.data
    if encoding == b"binary/null":
        return NULL
    return to_json(data, bytes_mode="base64") if encoding == b"binary/plain" else data


def wrap_external_json(data: Json) -> RawValue:
    """Return the payload of an external step's value, which may be in an envelope."""
    envelope = parse_envelope(data)
    return (
        RawValue(Payload(metadata=envelope[0], data=envelope[1])) if envelope else wrap_json(data)
    )


def extract_external_json(value: object) -> Json:
    """Return the JSON of an external step's payload, or an envelope if JSON would lose a part."""
    if not isinstance(value, RawValue):
        return to_json(value)
    data, metadata = extract_json(value), value.payload.metadata
    is_plain = len(metadata) == 1 and metadata.get("encoding") in (b"json/plain", b"binary/plain")
    if metadata.get("encoding") == b"binary/null" or (
        is_plain and not data.startswith(ENVELOPE_PREFIX)
    ):
        return data
    return build_envelope(metadata, value.payload.data)


async def is_metadata_encoded(converter: DataConverter) -> bool:
    """Return False if `converter` has a codec that leaves the metadata of a payload readable."""
    if converter.payload_codec is None:
        return True
    probe = Payload(metadata={"encoding": b"json/plain", "sagas-probe": b"1"}, data=NULL)
    try:
        encoded = await converter.payload_codec.encode([probe])
    except Exception:  # The codec may require a serialization context.
        return False
    return not any("sagas-probe" in payload.metadata for payload in encoded)


def declare_raw_parameters(fn: Any, count: int, *, is_method: bool = False) -> None:
    """Give `fn` a signature of `count` `RawValue` parameters.

    The SDK then leaves deserialization to the library, which can report an invalid value.
    """
    names = [f"value{index}" for index in range(count)]
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
        for name in ["self"] * is_method + names
    ]
    fn.__signature__ = inspect.Signature(parameters)
    fn.__annotations__ = dict.fromkeys([*names, "return"], RawValue)
