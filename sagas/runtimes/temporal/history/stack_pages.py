"""Converts a `StackPage` to and from one payload."""

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.common import RawValue

from sagas.runtimes.temporal.history.schema import STACK_PAGE, StackPage


def parse_stack_page(payload: Payload) -> StackPage:
    if payload.metadata.get("encoding") != b"binary/plain":
        return STACK_PAGE.deserialize(payload.data)
    page_json, *values = (part.data for part in Payloads.FromString(payload.data).payloads)
    page = STACK_PAGE.deserialize(page_json)
    for entry in page.entries:
        entry.args = [values[int(index)].decode() for index in entry.args]
        entry.result = entry.result and values[int(entry.result)].decode()
    return page


def serialize_stack_page(page: StackPage, max_bytes: int) -> RawValue:
    """A large page is binary, because escaping its values could exceed the payload limit."""
    result = STACK_PAGE.to_payload(page)
    if len(result.payload.data) <= max_bytes:
        return result
    values: list[Payload] = []

    def replace_with_index(text: str) -> str:
        values.append(Payload(data=text.encode()))
        return str(len(values) - 1)

    for entry in page.entries:
        entry.args = list(map(replace_with_index, entry.args))
        entry.result = entry.result and replace_with_index(entry.result)
    parts = Payloads(payloads=[Payload(data=STACK_PAGE.serialize(page)), *values])
    return RawValue(Payload(metadata={"encoding": b"binary/plain"}, data=parts.SerializeToString()))
