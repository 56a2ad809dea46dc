"""Estimates the size of a payload in the history, after the codec and the external storage.

The engine's limits allow for a codec that expands a payload by 38%, which covers base64. A *stored
size* is in the same unit as those limits. Each property is rounded up to one of a few levels, so
that a workflow can record it with patch markers.
"""

import math
import os
from base64 import b85encode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter

from sagas.definitions.serialization import Json

EXPANSION_LEVELS = (1.5, 2.0, 3.0, 6.0)
INLINE_LIMIT_LEVELS = (2**18, 2**19, 2**20, 1_400_000)

_ALLOWED_EXPANSION = 1.38
_PROBE_BYTES = 32_000
_MAX_EXTERNAL_BYTES = 2_000_000_000
"""A protobuf message, and so a payload, is limited to 2 GiB."""
_MAX_UNMEASURED_BYTES = 100_000


@dataclass(frozen=True, slots=True)
class PayloadSizes:
    expansion: float = 1
    """The factor by which the codec exceeds the allowed expansion."""
    inline_limit: int | None = None
    """With external storage, no payload in the history is larger than this."""

    def get_stored_size(self, sizes: Iterable[int]) -> int:
        """Return an upper bound for payloads whose JSON has `sizes`."""
        limit = self.inline_limit or math.inf
        return int(sum(min(size * self.expansion, limit) for size in sizes))

    def get_max_json_size(self, stored_size: int) -> int:
        """Return the size of the largest JSON whose payload fits in `stored_size`."""
        if self.inline_limit and self.inline_limit <= stored_size:
            return _MAX_EXTERNAL_BYTES
        return int(stored_size / self.expansion)


async def measure_payload_sizes(converter: DataConverter) -> PayloadSizes:
    """Measure the codec of `converter` with a nearly incompressible payload."""
    expansion, inline_limit = 1.0, None
    if codec := converter.payload_codec:
        data = b'"%b"' % b85encode(os.urandom(_PROBE_BYTES))
        with suppress(Exception):  # The codec may require a serialization context.
            encoded = await codec.encode([Payload(metadata={"encoding": b"json/plain"}, data=data)])
            excess = sum(payload.ByteSize() for payload in encoded) / len(data) / _ALLOWED_EXPANSION
            levels = (level for level in (1, *EXPANSION_LEVELS) if level >= excess)
            expansion = next(levels, EXPANSION_LEVELS[-1])
    if storage := converter.external_storage:
        threshold = storage.payload_size_threshold
        inline_limit = next((level for level in INLINE_LIMIT_LEVELS if level >= threshold), None)
    return PayloadSizes(expansion, inline_limit)


async def measure_stored_size(converter: DataConverter, values: Iterable[Json]) -> int:
    """Return the stored size of `values` that a client sends. Small ones need no measurement."""
    sizes = list(map(len, values))
    if sum(sizes) <= _MAX_UNMEASURED_BYTES:
        return sum(sizes)
    return (await measure_payload_sizes(converter)).get_stored_size(sizes)
