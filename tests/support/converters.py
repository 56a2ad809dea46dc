"""Payload codecs, a storage driver and a payload converter, as an application would write them."""

import os
import uuid
from base64 import b64decode, b64encode
from dataclasses import replace
from pathlib import Path

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import (
    CompositePayloadConverter,
    DefaultPayloadConverter,
    EncodingPayloadConverter,
    ExternalStorage,
    PayloadCodec,
    StorageDriver,
    StorageDriverClaim,
)


class MergingCodec(PayloadCodec):
    """Encodes any number of payloads as one, in base64."""

    encode_bytes, decode_bytes = staticmethod(b64encode), staticmethod(b64decode)

    async def encode(self, payloads):
        data = self.encode_bytes(Payloads(payloads=payloads).SerializeToString())
        return [Payload(metadata={"encoding": b"binary/merged"}, data=data)]

    async def decode(self, payloads):
        return [
            decoded
            for payload in payloads
            for decoded in Payloads.FromString(self.decode_bytes(payload.data)).payloads
        ]


class HexCodec(MergingCodec):
    """Doubles the size of its payloads."""

    encode_bytes = staticmethod(lambda data: data.hex().encode())
    decode_bytes = staticmethod(lambda data: bytes.fromhex(data.decode()))


class DirectoryDriver(StorageDriver):
    def __init__(self, directory=None):
        self.directory = Path(directory or os.environ["PAYLOAD_DIRECTORY"])

    def name(self):
        return "directory"

    async def store(self, context, payloads):
        claims = [StorageDriverClaim({"file": str(uuid.uuid4())}) for _ in payloads]
        for claim, payload in zip(claims, payloads, strict=True):
            (self.directory / claim.claim_data["file"]).write_bytes(payload.SerializeToString())
        return claims

    async def retrieve(self, context, claims):
        paths = [self.directory / claim.claim_data["file"] for claim in claims]
        return [Payload.FromString(path.read_bytes()) for path in paths]


def create_storage_converter(directory, codec=None):
    storage = ExternalStorage([DirectoryDriver(directory)])
    return replace(pydantic_data_converter, external_storage=storage, payload_codec=codec)


class Label:
    """A class that pydantic cannot serialize."""

    def __init__(self, text):
        self.text = text


class LabelEncoding(EncodingPayloadConverter):
    encoding = "text/label"

    def to_payload(self, value):
        if isinstance(value, Label):
            return Payload(metadata={"encoding": b"text/label"}, data=value.text.encode())
        return None

    def from_payload(self, payload, type_hint=None):
        return Label(payload.data.decode())


class LabelConverter(CompositePayloadConverter):
    def __init__(self):
        defaults = DefaultPayloadConverter.default_encoding_payload_converters
        super().__init__(LabelEncoding(), *defaults)
