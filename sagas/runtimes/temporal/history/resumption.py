"""What a resumed run lacks of the runs that it continues, and must not execute again."""

from collections.abc import Sequence
from dataclasses import replace

from sagas.definitions.report import Phase, RepairAction, StepState
from sagas.engine.events import (
    CallEnded,
    CallStarted,
    Event,
    IncidentOpened,
    IncidentRepaired,
    SagaOpened,
)
from sagas.engine.failures import Failure
from sagas.runtimes.temporal.history.payloads import StoredPayloads, wrap_json
from sagas.runtimes.temporal.history.reader import RunHistory
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot, build_snapshot


def get_final_outcomes(run: RunHistory) -> dict[str, StoredPayloads | Failure]:
    """Return, by idempotency key, the results of `run` and its rejections before the pivot."""
    outcomes: dict[str, StoredPayloads | Failure] = {
        key: outcome for key, outcome in run.outcomes.items() if not isinstance(outcome, Failure)
    }
    for step in build_snapshot([run]).report.steps:
        outcome = run.outcomes.get(step.key)
        if step.state is StepState.REJECTED and isinstance(outcome, Failure):
            if outcome.is_rejection and step.attempts == 1 and not step.past_pivot:
                outcomes[step.key] = outcome
        elif step.error:  # The engine could not deserialize the result.
            outcomes.pop(step.key, None)
    keys: dict[tuple[int | None, Phase], str] = {}
    incident_keys: dict[str, str | None] = {}
    for event in run.events:
        if isinstance(event, CallStarted):
            keys[event.call_number, event.phase] = event.key
        elif isinstance(event, IncidentOpened):
            incident_keys[event.incident_id] = keys.get((event.call_number, event.phase))
        elif isinstance(event, IncidentRepaired):
            key = incident_keys[event.incident_id]
            if key and event.action is RepairAction.RESOLVE:
                outcomes[key] = StoredPayloads(None, [wrap_json(event.result.encode()).payload])
    return outcomes


def find_finished_calls(run: RunHistory, earlier: Sequence[SagaSnapshot]) -> dict[str, str]:
    """Return, by idempotency key, the run that has an outcome which the resumed `run` lacks."""
    runs = {snapshot.histories[0].run_id: snapshot.histories[0] for snapshot in earlier}
    known_keys = get_final_outcomes(run).keys()
    finished: dict[str, str] = {}
    # Any other reset was a request to execute the calls again.
    while run.resumed_at and (base := runs.get(run.reset_base_run_ids[-1])):
        finished = (
            dict.fromkeys(get_final_outcomes(base).keys() - known_keys, base.run_id) | finished
        )
        run = base
    return finished


def find_clock_readings(run: RunHistory, earlier: Sequence[SagaSnapshot]) -> dict[int, float]:
    """Return the values of `now()` that the runs before the resumed `run` used, and it lacks."""
    runs = {snapshot.histories[0].run_id: snapshot.histories[0] for snapshot in earlier}
    last_number = max(_get_clock_readings(run), default=0)
    readings: dict[int, float] = {}
    while run.resumed_at and (base := runs.get(run.reset_base_run_ids[-1])):
        readings, run = _get_clock_readings(base) | readings, base
    return {number: timestamp for number, timestamp in readings.items() if number > last_number}


def remove_inherited_calls(snapshot: SagaSnapshot, run: RunHistory) -> SagaSnapshot:
    """Return `snapshot` without the calls that ended in the history that it shares with `run`."""
    if snapshot.has_recovery:
        return snapshot
    earlier_run = snapshot.histories[0]
    shared = set(map(_get_call_event_id, run.events))
    numbers = {call.call_number for call, _ in earlier_run.pending_activities.values()}
    numbers |= {
        event_id[0]
        for event_id in map(_get_call_event_id, earlier_run.events)
        if event_id and event_id not in shared
    }
    steps = [step for step in snapshot.report.steps if step.call in numbers]
    return replace(snapshot, report=snapshot.report.model_copy(update={"steps": steps}))


def remove_later_transactions(snapshot: SagaSnapshot, transaction_count: int) -> SagaSnapshot:
    """Return `snapshot` up to the end of that many `transaction()` blocks, or else unchanged."""
    run = snapshot.histories[0]
    # The first event is implied by the first workflow task. The others open a block.
    starts = [index for index, event in enumerate(run.events) if type(event) is SagaOpened][1:]
    if len(starts) <= transaction_count or snapshot.has_recovery:
        return snapshot
    return build_snapshot([replace(run, events=run.events[: starts[transaction_count]])])


def _get_clock_readings(run: RunHistory) -> dict[int, float]:
    calls = [event for event in run.events if isinstance(event, CallStarted)]
    return dict(item for call in calls for item in (call.clock_readings or {}).items())


def _get_call_event_id(event: Event) -> tuple[int, type, Phase, float] | None:
    if isinstance(event, CallStarted | CallEnded):
        return event.call_number, type(event), event.phase, event.timestamp
    return None
