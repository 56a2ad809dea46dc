"""Incidents: the saga stays open as `STUCK` until an operator applies one repair to each."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from sagas.definitions.errors import InvalidValue, Refused
from sagas.definitions.report import Incident, Phase, RepairAction
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.serialization import Json, ValueType
from sagas.definitions.status import Status
from sagas.definitions.step import Step
from sagas.definitions.type_description import describe_type
from sagas.engine.active_calls import ActiveCalls, CallRepair, PendingRepair, build_retry_incident
from sagas.engine.dead_letter import DeadLetterSender
from sagas.engine.event_log import EventLog
from sagas.engine.events import CallRetried, IncidentOpened, IncidentRepaired
from sagas.engine.failures import Failure
from sagas.engine.lifecycle import Lifecycle
from sagas.engine.limits import get_size_error
from sagas.engine.runtime import Runtime
from sagas.engine.scope import StepRecord
from sagas.engine.task_tracker import TaskTracker


@dataclass(slots=True)
class _OpenIncident:
    event: IncidentOpened
    status_if_abandoned: Status
    validate_result: Callable[[Json], object] | None
    result_type: ValueType | None
    repair: asyncio.Future[IncidentRepaired]


@dataclass(eq=False)
class IncidentManager:
    _runtime: Runtime
    _settings: SagaSettings
    _log: EventLog
    _tasks: TaskTracker
    _lifecycle: Lifecycle
    _dead_letters: DeadLetterSender
    _active_calls: ActiveCalls
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _open_incidents: dict[str, _OpenIncident] = field(default_factory=dict)
    _incident_count: int = 0
    failed_settings: SagaSettings | None = None
    """The settings of the scope whose `when_stuck="fail"` abandoned the saga, if one did."""
    should_retry: Callable[[int, Phase], Awaitable[bool]] | None = None
    """Returns whether a failed call is retried instead, because the saga was resumed."""

    async def open_incident(
        self,
        record: StepRecord | None,
        phase: Phase,
        reason: str,
        cause: Failure | None,
        actions: list[RepairAction],
        *,
        is_committed: bool = False,
        validate_result: Callable[[Json], object] | None = None,
        result_type: ValueType | None = None,
    ) -> IncidentRepaired:
        """Open an incident and wait for its repair.

        Args:
            record: The step call, or `None` if the incident concerns the whole saga.
            phase: Whether the step or its compensation failed.
            reason: The description for the operator.
            cause: The failure, if there is one.
            actions: The repairs that apply.
            is_committed: Whether the saga may be after its pivot, so that abandoning it results in
                `FAILED` instead of `COMPENSATION_FAILED`.
            validate_result: Raises `InvalidValue` for an invalid result of `resolve`.
            result_type: The type of the result of `resolve`, if it is known.

        Returns:
            The repair. It is `ABANDON`, at once, if the saga is abandoned or `when_stuck="fail"`.
            A repair that ended the retries of `record` is also applied at once.
        """
        pending = (
            self._active_calls.pending_repairs.pop(record.call_number, None) if record else None
        )
        if (
            self.should_retry
            and record
            and not pending
            and RepairAction.RETRY in actions
            and await self.should_retry(record.call_number, phase)
            and not self._lifecycle.abandoned_result
        ):
            return IncidentRepaired(self._loop.time(), "", RepairAction.RETRY, is_resumption=True)
        now = self._loop.time()
        self._incident_count += 1
        # A reset reapplies old repairs. The timestamp keeps them from matching a new incident.
        incident_id = f"{self._incident_count}-{int(now * 1000):x}"
        status = Status.FAILED if is_committed else Status.COMPENSATION_FAILED
        is_compensation = phase is Phase.COMPENSATION
        settings = record.settings if record else self._settings
        when_stuck = self._settings.when_stuck
        if settings.when_stuck != when_stuck and self._runtime.uses_rule("nested-when-stuck"):
            when_stuck = settings.when_stuck
        if when_stuck == "fail" and not pending:
            if not self._lifecycle.abandoned_result:
                self.failed_settings = settings
            keeps_compensating = is_compensation and record and record.settings.keep_compensating
            cause = cause or Failure("Stuck", reason)
            self._abandon_saga(status, cause, is_immediate=not keeps_compensating)
        if self._lifecycle.abandoned_result:
            if pending:
                pending.refusal.set_result("the saga has been abandoned")
            return IncidentRepaired(now, incident_id, RepairAction.ABANDON)
        name, call_number = self._runtime.saga_name, None
        if record:
            spec, call_number = record.compensation_spec, record.call_number
            name = spec.name if spec and is_compensation else record.name
        is_outcome_unknown = RepairAction.REJECT in actions
        event = IncidentOpened(
            now, incident_id, call_number, name, phase, reason, actions, is_outcome_unknown, cause
        )
        event.result_type = describe_type(result_type.annotation) if result_type else None
        incident = _OpenIncident(
            event, status, validate_result, result_type, self._loop.create_future()
        )
        self._open_incidents[incident_id] = incident
        self._log.emit_event(event)
        if pending:
            self._apply_pending_repair(pending, incident_id)
        if not incident.repair.done():
            self._dead_letters.send_dead_letter(settings)
        return await incident.repair

    def validate_repair(self, repair: IncidentRepaired, *, is_accepted: bool = False) -> None:
        """Raise `Refused` unless `repair` applies to an open incident."""
        incident = self._open_incidents.get(repair.incident_id)
        if incident is None:
            raise Refused(
                f"incident={repair.incident_id!r} is not open "
                f"(open: {list(self._open_incidents)[:20]}); call report() for the current ids"
            )
        _validate_action(repair, incident.event)
        _validate_result(
            repair, incident.validate_result, incident.result_type, is_accepted=is_accepted
        )

    def validate_call_repair(self, request: CallRepair, *, is_accepted: bool = False) -> Incident:
        """Return the retrying call that `request` applies to, or raise `Refused`."""
        repair, call = request.repaired, self._active_calls.get_call(request.call.key)
        incident = build_retry_incident(self._log.events, request.call)
        if incident.id != repair.incident_id:
            raise Refused(f"{incident.name} has been repaired since its state was read")
        _validate_action(repair, incident)
        if incident.phase is Phase.STEP and isinstance(step := call.request.definition, Step):

            def validate_size(result: Json) -> None:
                max_size = call.request.policy.max_result_bytes
                if message := get_size_error(f"the result of {step.name}", len(result), max_size):
                    raise InvalidValue(message)

            result_type = step.signature.result_type
            _validate_result(repair, validate_size, result_type, is_accepted=is_accepted)
        return incident

    def apply_call_repair(self, request: CallRepair) -> asyncio.Future[str | None]:
        """Repair a call that is still retrying, once its running attempt has stopped.

        Returns:
            A future of `None` if the repair was applied, or else of the reason for its refusal.
        """
        incident = self.validate_call_repair(request, is_accepted=True)
        repair, target = request.repaired, request.call
        call, number = self._active_calls.get_call(target.key), target.call_number
        call.failure, call.attempts = target.cause, max(call.attempts, target.attempts)
        refusal: asyncio.Future[str | None] = self._loop.create_future()
        if repair.action is not RepairAction.RETRY:
            pending = PendingRepair(repair, target.cause, refusal)
            self._active_calls.pending_repairs[number] = pending
            self._active_calls.stop_requests(number)
            return refusal
        self._log.emit_event(
            CallRetried(self._loop.time(), number, incident.name, repair.operator, repair.reason)
        )
        if not target.is_attempt_running:
            self._active_calls.stop_requests(number, target.key)
        refusal.set_result(None)
        return refusal

    def apply_repair(self, repair: IncidentRepaired) -> None:
        self.validate_repair(repair, is_accepted=True)
        incident = self._open_incidents.pop(repair.incident_id)
        repair = replace(repair, timestamp=self._loop.time())
        self._log.emit_event(repair)
        incident.repair.set_result(repair)
        if repair.action is RepairAction.ABANDON:
            cause = incident.event.cause or Failure("Stuck", incident.event.reason)
            self._abandon_saga(incident.status_if_abandoned, cause, is_immediate=True)

    def _apply_pending_repair(self, pending: PendingRepair, incident_id: str) -> None:
        try:
            self.apply_repair(replace(pending.repair, incident_id=incident_id))
        except Refused as error:
            pending.refusal.set_result(f"{error}; the saga is now STUCK")
        else:
            pending.refusal.set_result(None)

    def _abandon_saga(self, status: Status, cause: Failure, *, is_immediate: bool) -> None:
        if is_immediate:
            self._tasks.request_abort()
            for incident_id, incident in self._open_incidents.items():
                repair = IncidentRepaired(self._loop.time(), incident_id, RepairAction.ABANDON)
                incident.repair.set_result(repair)
            self._open_incidents.clear()
        self._lifecycle.abandon_saga(status, cause, is_immediate=is_immediate)


def _validate_action(repair: IncidentRepaired, incident: Incident | IncidentOpened) -> None:
    if repair.action not in incident.actions:
        raise Refused(
            f"{repair.action} does not apply to {incident.name}; "
            f"use {' or '.join(incident.actions)}"
        )


def _validate_result(
    repair: IncidentRepaired,
    validate: Callable[[Json], object] | None,
    result_type: ValueType | None,
    *,
    is_accepted: bool,
) -> None:
    if repair.action is not RepairAction.RESOLVE:
        return
    result = repair.result.encode()
    try:
        if validate:
            validate(result)
        if result_type:
            # An accepted repair is replayed, and format 1 accepted unknown keys.
            (result_type.deserialize if is_accepted else result_type.deserialize_input)(result)
    except InvalidValue as error:
        raise Refused(str(error)) from None
