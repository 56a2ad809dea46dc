"""The internal activities that give a workflow the facts that its own replay does not."""

from collections.abc import Sequence
from operator import is_not

from pydantic_core import from_json
from temporalio import activity
from temporalio.common import RawValue

from sagas.definitions.report import Phase, StepState
from sagas.definitions.serialization import NULL
from sagas.engine.divergence import compute_call_digest
from sagas.engine.events import CallStarted
from sagas.engine.failures import Failure
from sagas.engine.limits import MAX_PAYLOAD_BYTES
from sagas.engine.runtime import EarlierCall, Findings
from sagas.engine.saga_run import hash_arguments
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.lost_tasks import find_rollback
from sagas.runtimes.temporal.history.payloads import (
    StoredPayloads,
    extract_json,
    wrap_json,
)
from sagas.runtimes.temporal.history.read_errors import describe_deleted_runs, describe_read_error
from sagas.runtimes.temporal.history.reader import RunHistory, fetch_run_history
from sagas.runtimes.temporal.history.resets import (
    fetch_earlier_snapshots,
    may_have_pivoted,
    select_calls,
)
from sagas.runtimes.temporal.history.resumption import (
    find_clock_readings,
    find_finished_calls,
    get_final_outcomes,
    remove_inherited_calls,
    remove_later_transactions,
)
from sagas.runtimes.temporal.history.runs import fetch_reset_group
from sagas.runtimes.temporal.history.schema import (
    FINDINGS,
    RECORD,
    AttemptFailure,
    write_local_result,
)
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot, build_snapshot
from sagas.runtimes.temporal.throttling import get_retrying_client

_cached_outcomes: dict[str, dict[str, StoredPayloads | Failure]] = {}
"""The outcomes of the last run that was read, since a resumed run may copy thousands of them."""


@activity.defn(name=names.NO_OP_ACTIVITY)
async def do_nothing() -> None:
    """The workflow gets this result only after every other job of its workflow task."""


@activity.defn(name=names.RECONCILE_ACTIVITY)
async def collect_findings(
    checkpoint_event_id: int | None,
    was_reset: bool,
    may_use_local_steps: bool,
    transaction_count: int,
    last_event_id: int | None,
) -> RawValue:
    """Check for a task lost between the two event ids, and the other runs if `was_reset`."""
    findings = Findings()
    try:
        history = await fetch_run_history(
            get_retrying_client(activity.client()), *_get_current_run()
        )
        if checkpoint_event_id is not None:
            tasks = history.get_lost_tasks(checkpoint_event_id)
            findings.has_lost_task = any(
                last_event_id is None or task.event_id < last_event_id for task in tasks
            )
            findings.has_lost_rollback_task = (
                history.lost_task_event_id > checkpoint_event_id and not tasks
            )
        if was_reset:
            earlier, findings.read_error = await _fetch_earlier_runs()
            if history.resumed_at:
                earlier = _inspect_resumption(history, earlier, transaction_count, findings)
            await _inspect_earlier_runs(history, earlier, findings, may_use_local_steps)
            findings.has_lost_task |= may_use_local_steps and any(
                snapshot.histories[0].may_lack_last_steps for snapshot in earlier
            )
    except Exception as error:
        findings.read_error = describe_read_error(error)
    return FINDINGS.to_payload(findings)


@activity.defn(name=names.READ_LOST_TASK_ACTIVITY)
async def read_lost_task(checkpoint_event_id: int) -> RawValue:
    """Check for a task that was lost after `checkpoint_event_id` and before any cancellation."""
    try:
        history = await fetch_run_history(
            get_retrying_client(activity.client()), *_get_current_run()
        )
    except Exception as error:
        findings = Findings(has_lost_task=True, read_error=describe_read_error(error))
        return FINDINGS.to_payload(findings)
    tasks, findings = history.get_lost_tasks(checkpoint_event_id), Findings()
    # A later task ran steps only to repeat those of an earlier one.
    if not all(task.follows_cancellation for task in tasks):
        findings.has_lost_task = True
        findings.is_task_repeatable = all(task.is_repeatable for task in tasks)
    findings.was_task_interrupted = findings.has_lost_task and any(
        task.was_interrupted for task in tasks
    )
    return FINDINGS.to_payload(findings)


@activity.defn(name=names.READ_ARGUMENTS_ACTIVITY)
async def read_earlier_arguments(key: str) -> RawValue:
    """Return the array of arguments that an earlier run sent with `key`, or an empty array."""
    try:
        earlier, _ = await _fetch_earlier_runs()
        args = await _get_arguments_by_key(earlier)[key].decode_json()
    except Exception as error:
        describe_read_error(error)
        args = []
    return wrap_json(b"[%b]" % b",".join(args))


@activity.defn(name=names.READ_OUTCOME_ACTIVITY)
async def read_earlier_outcome(run_id: str, record: RawValue, arguments: RawValue) -> RawValue:
    """Return a `LocalResult` with the outcome that the call in `record` had in run `run_id`."""
    record_data = extract_json(record)
    (call,) = RECORD.deserialize(record_data).get_events()
    assert isinstance(call, CallStarted)
    args = [text.encode("latin-1") for text in from_json(extract_json(arguments))]
    result, failure = None, None
    try:
        outcome = (await _fetch_final_outcomes(run_id))[call.key]
        if isinstance(outcome, Failure):
            failure = outcome
        else:
            result = next(iter(await outcome.decode_json()), NULL)
    except Exception as error:
        failure = Failure("UnreadableOutcome", describe_read_error(error), ["builtins:Exception"])
    failed = AttemptFailure(1, failure, is_last_attempt=True) if failure else None
    fits = sum(map(len, args)) + len(result or NULL) <= MAX_PAYLOAD_BYTES
    stored_args = args if fits and call.phase is Phase.STEP else ()
    digest = compute_call_digest(call, args)
    return write_local_result(record_data, result, stored_args, failed, digest)


async def _fetch_final_outcomes(run_id: str) -> dict[str, StoredPayloads | Failure]:
    if (outcomes := _cached_outcomes.get(run_id)) is None:
        history = await fetch_run_history(
            get_retrying_client(activity.client()), _get_current_run()[0], run_id
        )
        _cached_outcomes.clear()
        outcomes = _cached_outcomes[run_id] = get_final_outcomes(history)
    return outcomes


def _inspect_resumption(
    history: RunHistory, earlier: list[SagaSnapshot], transaction_count: int, findings: Findings
) -> list[SagaSnapshot]:
    """Return the parts of the `earlier` runs that the current saga or transaction must repeat."""
    findings.resumed_at = history.resumed_at
    findings.should_roll_back = history.resumptions[max(history.resumptions)].should_roll_back
    findings.finished_calls = find_finished_calls(history, earlier)
    findings.clock_readings = find_clock_readings(history, earlier)
    truncated = [remove_later_transactions(snapshot, transaction_count) for snapshot in earlier]
    findings.has_later_transaction = any(map(is_not, truncated, earlier, strict=True))
    return [remove_inherited_calls(snapshot, history) for snapshot in truncated]


def _get_current_run() -> tuple[str, str]:
    info = activity.info()
    assert info.workflow_id
    assert info.workflow_run_id
    return info.workflow_id, info.workflow_run_id


async def _fetch_earlier_runs() -> tuple[list[SagaSnapshot], str]:
    """Return the runs that the current run was reset after, and which of them were deleted."""
    client, (workflow_id, run_id) = get_retrying_client(activity.client()), _get_current_run()
    group = await fetch_reset_group(client, workflow_id, run_id)
    assert group
    snapshots = await fetch_earlier_snapshots(client, group, run_id)
    return snapshots, describe_deleted_runs(group.deleted_run_ids)


async def _inspect_earlier_runs(
    history: RunHistory,
    earlier: Sequence[SagaSnapshot],
    findings: Findings,
    may_use_local_steps: bool,
) -> None:
    def may_hide_compensations(snapshot: SagaSnapshot) -> bool:
        run = snapshot.histories[0]
        has_lost_task = may_use_local_steps and run.is_last_task_lost
        # A recovery in progress will run every pending compensation.
        return snapshot.has_recovery or (has_lost_task and find_rollback(run.events) is not None)

    findings.may_have_pivoted = any(map(may_have_pivoted, earlier))
    compensated_keys = {
        step.key
        for snapshot in earlier
        for step in snapshot.report.steps
        if step.undo_started_at or (step.owed and may_hide_compensations(snapshot))
    }
    findings.compensated_keys = sorted(compensated_keys)
    effects = {key: call.step for key, call in select_calls(earlier).items() if call.has_effect}
    own_steps = build_snapshot([history]).report.steps
    own_keys = {step.key for step in own_steps if step.state in (StepState.DONE, StepState.UNDONE)}
    findings.uncompensated_keys = sorted(
        key
        for key, step in effects.items()
        if (step.undo or step.decides or step.past_pivot) and key not in own_keys
    )
    unfinished_keys = {
        step.key
        for snapshot in earlier
        for step in snapshot.report.steps
        if step.state in (StepState.RUNNING, StepState.IN_DOUBT)
        # A copied result does not record how the attempts before the last one ended.
        or (step.attempts > 1 and step.key in findings.finished_calls)
    }
    findings.earlier_calls = {
        key: EarlierCall(
            hash_arguments(await args.decode_json()),
            has_effect=key in effects,
            may_be_running=key in unfinished_keys,
        )
        for key, args in _get_arguments_by_key(earlier).items()
    }


def _get_arguments_by_key(snapshots: Sequence[SagaSnapshot]) -> dict[str, StoredPayloads]:
    return {
        event.key: args
        for snapshot in snapshots
        for event in snapshot.histories[0].events
        if isinstance(event, CallStarted)
        and event.phase is Phase.STEP
        and (args := snapshot.histories[0].args.get(event.call_number))
    }
