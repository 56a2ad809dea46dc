"""The payload codec of the saved histories whose names start with `codec-`."""

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

ENCODING = b"binary/xor"


def apply_xor(data: bytes) -> bytes:
    return data.translate(bytes(byte ^ 0x5A for byte in range(256)))


class XorCodec(PayloadCodec):
    """Makes payloads unreadable without the codec, as encryption would."""

    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": ENCODING}, data=apply_xor(payload.SerializeToString()))
            for payload in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(apply_xor(payload.data))
            if payload.metadata.get("encoding") == ENCODING
            else payload
            for payload in payloads
        ]
