"""The internal activity that reads a closed saga's compensation stack for its recovery."""

from dataclasses import replace
from itertools import chain

from pydantic_core import from_json
from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from sagas.definitions.errors import Refused
from sagas.definitions.serialization import NULL
from sagas.definitions.status import Status
from sagas.engine.events import CommitReverted, SagaOpened, SavedStack, StackEntry
from sagas.engine.failures import Failure
from sagas.engine.saved_stack import (
    build_saga_entry,
    estimate_entry_size,
    get_final_saga_error,
)
from sagas.engine.state import SagaState
from sagas.runtimes.temporal.history.composition import read_child_result
from sagas.runtimes.temporal.history.lock_records import read_latest_locks
from sagas.runtimes.temporal.history.names import READ_STACK_ACTIVITY, get_page_workflow_id
from sagas.runtimes.temporal.history.payloads import decode_payloads, extract_json
from sagas.runtimes.temporal.history.read_errors import describe_deleted_runs, describe_read_error
from sagas.runtimes.temporal.history.reader import RunHistory, fetch_run_history
from sagas.runtimes.temporal.history.resets import fetch_earlier_snapshots, inherit_calls
from sagas.runtimes.temporal.history.runs import fetch_reset_group
from sagas.runtimes.temporal.history.schema import (
    RECOVERY_INPUT,
    RecoveryInput,
    StackPage,
)
from sagas.runtimes.temporal.history.snapshot import (
    build_snapshot,
    fetch_earlier_recoveries,
    read_recovery_input,
)
from sagas.runtimes.temporal.history.stack_pages import parse_stack_page, serialize_stack_page
from sagas.runtimes.temporal.payload_sizes import measure_payload_sizes
from sagas.runtimes.temporal.throttling import get_retrying_client

_MAX_PAGE_BYTES = 1_000_000


@activity.defn(name=READ_STACK_ACTIVITY)
async def read_pending_compensations(
    recovery_input: RawValue, offset: int, compensation_name: str | None
) -> RawValue:
    """Return a `StackPage` of the pending entries from index `offset`, with their values.

    `compensation_name` names `@a_saga.compensation`. It is `""` if the saga has none, and `None` if
    the worker does not have the saga.
    """
    request = RECOVERY_INPUT.deserialize(extract_json(recovery_input))
    try:
        sizes = await measure_payload_sizes(activity.client().data_converter)
        max_bytes = int(_MAX_PAGE_BYTES / sizes.expansion)
        page = await _read_page(request, offset, compensation_name, max_bytes)
        return serialize_stack_page(page, max_bytes)
    except Exception as error:
        # This fails the recovery, so the saga stays INTERRUPTED and can be recovered again.
        message = f"the compensation stack was not read: {describe_read_error(error)}"
        raise ApplicationError(message, type="Refused", non_retryable=True) from None


async def _read_page(
    request: RecoveryInput, offset: int, compensation_name: str | None, max_bytes: int
) -> StackPage:
    client, saga_run = get_retrying_client(activity.client()), None
    recoveries = await fetch_earlier_recoveries(client, request)
    # The events of earlier runs refer to the entries of the first one's stack, which may be pages.
    first_request = await read_recovery_input(recoveries[0]) if recoveries else request
    if stack := first_request.saved_stack:
        page = _build_saved_page(await _load_entries(client, stack), recoveries)
    else:
        saga_run = await fetch_run_history(client, request.saga_id, request.run_id)
        if build_snapshot([saga_run]).report.status is Status.COMPLETED:
            page = await _read_completed_run(saga_run, recoveries, compensation_name)
        else:
            page, saga_run = await _read_interrupted_run(client, request, saga_run, recoveries)
        if saga_run.overrides:
            page.overrides = (await saga_run.overrides.decode_json())[0].decode()
    entries, page.entries, page_bytes = page.entries, [], 0
    for entry in entries[offset:]:
        if saga_run and entry.start_order >= 0:  # A restored entry has its values.
            await _load_values(entry, saga_run)
        page_bytes += estimate_entry_size(entry)
        if page_bytes > max_bytes and page.entries:
            break
        page.entries.append(entry)
    return page


async def _load_entries(client: Client, stack: SavedStack) -> SavedStack:
    """Return `stack` with its entries, which are in the input of a workflow if it is a page."""
    if stack.entries is not None:
        return stack
    holder = await fetch_run_history(client, get_page_workflow_id(stack.run_id), "")
    assert holder.input
    assert holder.input.converter
    payload, _ = await decode_payloads(holder.input.converter, holder.input.payloads)
    return replace(stack, entries=parse_stack_page(payload).entries)


async def _load_values(entry: StackEntry, saga_run: RunHistory) -> None:
    number, result = entry.call_number, None
    # The history has no result for a child workflow that the saga had to poll.
    if entry.result is None and entry.has_succeeded and number in saga_run.results:
        result = next(iter(await saga_run.results[number].decode_json()), NULL)
    if entry.compensation.child_id:
        entry.result, entry.orphan_timeout = NULL.decode(), None
        entry.saved_stack = read_child_result(result)[1] if result else None
    else:
        entry.args = [arg.decode() for arg in await saga_run.args[number].decode_json()]
        entry.result = result.decode() if result else entry.result


def _build_saved_page(stack: SavedStack, recoveries: list[RunHistory]) -> StackPage:
    """Return the entries of `stack` that the earlier `recoveries` have left pending."""
    state = SagaState()
    state.stack.restore_entries(stack.entries or ())
    # Confirmations are all repeated, under the same idempotency keys.
    if not stack.should_confirm:
        for event in chain.from_iterable(recovery.events for recovery in recoveries):
            state.apply_event(event)
    entries = state.stack.get_pending_entries()
    ended_at = (recoveries[-1].closed_at or 0) if recoveries else stack.timestamp
    page = StackPage(entries, len(entries), ended_at, False, Failure(""), overrides=stack.overrides)
    page.saved_stack = replace(stack, entries=None)
    return page


async def _read_completed_run(
    saga_run: RunHistory, recoveries: list[RunHistory], compensation_name: str | None
) -> StackPage:
    snapshot, saga_name = build_snapshot([saga_run]), saga_run.workflow_type
    stack = SavedStack(
        saga_name, saga_run.workflow_id, saga_run.run_id, [], saga_run.closed_at or 0
    )
    stack.locks = read_latest_locks(saga_run)
    has_begun_with_steps = any(
        isinstance(event, CommitReverted) for recovery in recoveries for event in recovery.events
    )
    args, refusal = await saga_run.decode_first_args(), ""
    if compensation_name is None:
        refusal = f"the worker has no @saga named {saga_name}; transaction() is not supported"
    elif compensation_name and args is not None and not has_begun_with_steps:
        state, (result, _) = saga_run.continued_state, await saga_run.decode_result()
        numbers = [state.call_count if state else 0, *(step.call for step in snapshot.report.steps)]
        context = from_json((await saga_run.context.decode_json())[0]) if saga_run.context else None
        names, number = (saga_name, compensation_name), max(numbers) + 1
        stack.entries = [build_saga_entry(*names, saga_run.seed, number, args, result, context)]
    elif (
        snapshot.report.pivoted
        or snapshot.report.committed_transactions
        or saga_run.has_earlier_effects
    ):
        refusal = get_final_saga_error(saga_name)
    else:
        snapshot.stack.revert_commit()
        stack.entries = snapshot.stack.get_pending_entries()
    return replace(_build_saved_page(stack, recoveries), refusal=refusal)


async def _read_interrupted_run(
    client: Client, request: RecoveryInput, saga_run: RunHistory, recoveries: list[RunHistory]
) -> tuple[StackPage, RunHistory]:
    """Return all entries, and the history that has their values."""
    group = await fetch_reset_group(client, request.saga_id, request.run_id)
    assert group
    if group.current.run_id != request.run_id:
        raise Refused(f"a reset has replaced run {request.run_id} with {group.current.run_id}")
    earlier = await fetch_earlier_snapshots(client, group, request.run_id)
    snapshot = build_snapshot([saga_run, *recoveries])
    snapshot = inherit_calls(snapshot, earlier)
    if snapshot.report.pivoted or snapshot.report.undecided:
        raise Refused("the saga may have passed its pivot")
    assert snapshot.cause
    saga_run, entries = snapshot.histories[0], snapshot.stack.get_pending_entries()
    earlier_runs = [previous.histories[0] for previous in earlier]
    has_lost_task = bool(saga_run.get_lost_tasks()) or any(
        run.may_lack_last_steps for run in earlier_runs
    )
    page = StackPage(
        entries, len(entries), snapshot.latest.closed_at or 0, has_lost_task, snapshot.cause
    )
    page.locks = read_latest_locks(saga_run)
    page.committed_count = snapshot.report.committed_transactions or 0
    page.has_earlier_effects = saga_run.has_earlier_effects or page.committed_count > 0
    page.read_error = describe_deleted_runs(group.deleted_run_ids)
    for run in (*earlier_runs, saga_run):
        # The first event is implied by the first workflow task. The others open a block.
        for event in run.events[1:]:
            if isinstance(event, SagaOpened):
                page.options = event.options
    return page, saga_run
