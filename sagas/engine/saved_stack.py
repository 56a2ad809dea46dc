"""Saves a compensation stack, so that it outlives its workflow run.

What exceeds a size limit is stored in pages. Each page is replaced by one entry, whose
compensation is a recovery of that page, so neither a payload nor a history grows with the stack.
"""

from collections.abc import Iterator, Sequence

from pydantic_core import to_json

from sagas.definitions.context_var import context_values
from sagas.definitions.serialization import Json
from sagas.definitions.step import Step, StepOrigin
from sagas.definitions.step_options import StepSettings
from sagas.engine.events import CompensationSpec, SavedStack, StackEntry
from sagas.engine.keys import derive_key
from sagas.engine.runtime import ChildRuntime
from sagas.engine.scope import StepRecord
from sagas.engine.stack import PAGE_COMPENSATION_NAME

_MAX_PAGE_BYTES = 500_000
_MAX_PAGE_ENTRIES = 1_000
_OVERHEAD_BYTES_PER_ENTRY = 300
_PAGE_ENTRY_NAME = "earlier steps"


async def _confirm_page() -> None: ...


PAGE_CONFIRMATION: Step[..., None] = Step(
    _confirm_page, "confirmation of earlier steps", StepSettings(), StepOrigin.MANAGED
)
"""Stands for the workflow that runs the confirmations of a stored page."""


def get_saga_entry_name(saga_name: str) -> str:
    """Return the name of the entry for `@a_saga.compensation`. A step may have the saga's name."""
    return f"saga {saga_name}"


def get_final_saga_error(saga_name: str) -> str:
    """Return why a completed saga that has passed its pivot cannot be compensated."""
    return (
        "it passed its pivot, confirmed a step or committed an independent transaction, so its "
        f"steps are final; add @{saga_name}.compensation "
        "to declare how the completed saga is compensated"
    )


def build_saga_entry(
    saga_name: str,
    compensation_name: str,
    seed: str,
    call_number: int,
    args: Sequence[Json],
    result: Json,
    context: dict[str, str] | None,
) -> StackEntry:
    """Return the entry that replaces the stack of a completed saga that has a compensation."""
    return StackEntry(
        call_number,
        get_saga_entry_name(saga_name),
        derive_key(seed, "saga compensation"),
        CompensationSpec(compensation_name, is_inline=True),
        -2,
        -1,
        [arg.decode() for arg in args],
        has_succeeded=True,
        result=result.decode(),
        context=context,
    )


def build_entries(records: Sequence[StepRecord]) -> list[StackEntry]:
    """Return the entries of the successful calls `records`, ordered before those of any new run."""
    offset = max((record.finish_order for record in records), default=0) + 1
    entries = []
    for record in records:
        spec, has_values = record.compensation_spec, not record.is_workflow_compensation
        assert spec
        entry = StackEntry(
            record.call_number,
            record.name,
            record.key,
            spec,
            record.start_order - offset,
            record.finish_order - offset,
            [arg.decode() for arg in record.args] if has_values else [],
            has_succeeded=True,
            result=record.result.decode() if record.result and has_values else "null",
            context=record.context.get(context_values),
            saved_stack=record.saved_stack,
        )
        if record.was_interrupted or spec.settle_seconds:
            entry.attempts = record.attempts  # More than one makes the compensation settle.
        entries.append(entry)
    return entries


async def save_stack(
    runtime: ChildRuntime, entries: list[StackEntry], max_inline_bytes: int
) -> SavedStack:
    """Return the stack of `entries`, with pages in place of all but `max_inline_bytes`."""
    while sum(map(estimate_entry_size, entries)) > max_inline_bytes:
        # Pages nest only when their own entries fill half of the limit.
        kept = [entry for entry in entries if entry.saved_stack and entry.saved_stack.is_page]
        if sum(map(estimate_entry_size, kept)) > max_inline_bytes / 2:
            kept = []
        pages = _split_into_pages(entries[len(kept) :])
        entries = [*kept, *[await _store_page(runtime, page) for page in pages]]
    return await runtime.save_stack(entries, is_page=False)


def get_escaped_size(text: str) -> int:
    """Return the bytes of the JSON `text` as a string inside other JSON."""
    return len(text.encode()) + text.count('"') + text.count("\\")


def estimate_entry_size(entry: StackEntry) -> int:
    """Return the approximate bytes of the JSON of `entry`."""
    texts = [*entry.args, entry.result or "", *(entry.context or {}).values()]
    size = _OVERHEAD_BYTES_PER_ENTRY + sum(map(get_escaped_size, texts))
    if stack := entry.saved_stack:
        inline_entries = () if stack.is_page else stack.entries or ()
        size += _OVERHEAD_BYTES_PER_ENTRY + sum(map(estimate_entry_size, inline_entries))
        size += len(to_json(stack.locks)) if stack.locks else 0
    return size


def _split_into_pages(entries: list[StackEntry]) -> Iterator[list[StackEntry]]:
    page: list[StackEntry] = []
    page_bytes = 0
    for entry in entries:
        size = estimate_entry_size(entry)
        if page and (page_bytes + size > _MAX_PAGE_BYTES or len(page) == _MAX_PAGE_ENTRIES):
            yield page
            page, page_bytes = [], 0
        page.append(entry)
        page_bytes += size
    yield page


async def _store_page(runtime: ChildRuntime, page: list[StackEntry]) -> StackEntry:
    stack, last = await runtime.save_stack(page, is_page=True), page[-1]
    has_confirmation = any(entry.compensation.confirmation for entry in page)
    confirmation_name = PAGE_CONFIRMATION.name if has_confirmation else None
    return StackEntry(
        last.call_number,
        _PAGE_ENTRY_NAME,
        stack.run_id,
        CompensationSpec(PAGE_COMPENSATION_NAME, confirmation=confirmation_name),
        # Pages are compensated one after another, and after every step that started later.
        last.start_order,
        last.start_order + 1,
        [],
        has_succeeded=True,
        result="null",
        saved_stack=stack,
    )
