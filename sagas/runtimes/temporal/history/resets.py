"""Combines the step calls of the runs that resets relate, by idempotency key."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from temporalio.client import Client

from sagas.definitions.report import Phase, StepReport, StepState
from sagas.definitions.status import Status
from sagas.engine.events import CallEnded, CallStarted, PivotPassed
from sagas.runtimes.temporal.history.runs import ResetGroup
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot, build_snapshot, fetch_snapshot


@dataclass(slots=True)
class RecordedCall:
    snapshot: SagaSnapshot
    step: StepReport

    @property
    def has_effect(self) -> bool:
        """Whether a side effect of the call may remain."""
        return self.step.state not in (StepState.REJECTED, StepState.UNDONE)


async def fetch_earlier_snapshots(
    client: Client, group: ResetGroup, run_id: str
) -> list[SagaSnapshot]:
    """Return the snapshots of the runs of `group` that started before `run_id`, oldest first."""
    snapshots: list[SagaSnapshot] = []
    for run in group.runs:
        if run.run_id == run_id:
            break
        snapshot = await fetch_snapshot(client, run.id, run.run_id)
        snapshots.append(
            inherit_calls(snapshot, snapshots) if snapshot.was_interrupted else snapshot
        )
    return snapshots


def select_calls(snapshots: Sequence[SagaSnapshot]) -> dict[str, RecordedCall]:
    """Return the record of each idempotency key that describes the state of its side effect."""
    calls_by_key: defaultdict[str, list[RecordedCall]] = defaultdict(list)
    for snapshot in reversed(snapshots):
        for step in snapshot.report.steps:
            calls_by_key[step.key].append(RecordedCall(snapshot, step))
    return {key: _select_call(calls) for key, calls in calls_by_key.items()}


def may_have_pivoted(snapshot: SagaSnapshot) -> bool:
    report = snapshot.report
    has_committed = report.status is Status.COMPLETED or bool(report.committed_transactions)
    return report.pivoted or report.undecided or has_committed


def inherit_calls(snapshot: SagaSnapshot, earlier: Sequence[SagaSnapshot]) -> SagaSnapshot:
    """Add the pending compensations and the pivot of the `earlier` runs to an interrupted run."""
    if not earlier:
        return snapshot
    saga_run, *recoveries = snapshot.histories
    own_steps = build_snapshot([saga_run]).report.steps
    own_keys = {step.key for step in own_steps if step.state is not StepState.REJECTED}
    committed_keys = {step.key for step in own_steps if not step.owed}
    # A recovery's events refer to these numbers, so they depend only on the closed saga runs.
    numbers: dict[str, int] = {}
    first_number = max((step.call for step in own_steps), default=0) + 1
    for previous in earlier:
        for event in previous.histories[0].events:
            if not isinstance(event, CallStarted) or event.phase is not Phase.STEP:
                continue
            if event.key not in own_keys:
                numbers.setdefault(event.key, first_number + len(numbers))
    merged = replace(
        saga_run, events=[*saga_run.events], args={**saga_run.args}, results={**saga_run.results}
    )
    calls = select_calls(earlier)
    for previous in earlier:
        source = previous.histories[0]
        new_numbers = {
            call.step.call: numbers[key]
            for key, call in calls.items()
            if call.snapshot is previous and call.step.owed and key in numbers
        }
        for event in source.events:
            if isinstance(event, CallStarted | CallEnded) and event.call_number in new_numbers:
                copy = replace(event, call_number=new_numbers[event.call_number])
                if isinstance(copy, CallEnded):
                    copy.is_definite = False  # The call is pending, so an operator resolved it.
                merged.events.append(copy)
        for values, inherited in ((merged.args, source.args), (merged.results, source.results)):
            values |= {new: inherited[old] for old, new in new_numbers.items() if old in inherited}
    # An earlier `transaction()` block commits its calls without a pivot.
    has_committed_call = any(
        call.step.undo and call.has_effect and not call.step.owed and key not in committed_keys
        for key, call in calls.items()
    )
    if has_committed_call or any(map(may_have_pivoted, earlier)):
        merged.events.append(PivotPassed(saga_run.closed_at or 0))
    inherited_snapshot = build_snapshot([merged, *recoveries])
    inherited_snapshot.report.repairs = snapshot.report.repairs
    return replace(inherited_snapshot, description=snapshot.description)


def _select_call(calls: list[RecordedCall]) -> RecordedCall:
    # A rejection says nothing about the attempts that another run made.
    calls = [call for call in calls if call.step.state is not StepState.REJECTED] or calls
    last_started_at = max(call.step.started_at for call in calls)

    def get_rank(call: RecordedCall) -> tuple[bool, ...]:
        step = call.step
        is_compensated = (
            step.state is StepState.UNDONE
            and (step.undo_finished_at or step.started_at) >= last_started_at
        )
        return is_compensated, call.has_effect, not step.owed, step.state is StepState.DONE

    return max(calls, key=get_rank)
