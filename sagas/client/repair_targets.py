"""Selects the incidents and the retrying calls that an operator's repair applies to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sagas.definitions.errors import Refused
from sagas.definitions.report import Incident, RepairAction, Report
from sagas.definitions.status import Status
from sagas.engine.active_calls import CallRepair, RetryingCall, build_retry_incident
from sagas.engine.child_incidents import get_original_incident_id
from sagas.engine.events import Event, IncidentRepaired

_MAX_LISTED_CALLS = 20
_HINTS = {
    Status.BLOCKED: "; deploy fixed code and use retry, or roll it back with cancel --force",
    Status.INTERRUPTED: "; use recover to compensate it, or resume",
    Status.FAILED: "; use resume or acknowledge",
    Status.COMPENSATION_FAILED: "; use resume or acknowledge",
}


@dataclass(frozen=True, slots=True)
class RepairRequest:
    """The arguments of `retry`, `resolve`, `reject` or `abandon`."""

    repair: IncidentRepaired
    """Its `incident_id` is empty unless the caller named an incident."""
    call: int | str | None = None


@dataclass(frozen=True, slots=True)
class RepairTarget:
    """An open incident or, if `retrying_call` is set, a call that is still retrying."""

    incident: Incident
    retrying_call: RetryingCall | None = None

    def build_message(self, repair: IncidentRepaired) -> IncidentRepaired | CallRepair:
        repair = replace(repair, incident_id=get_original_incident_id(self.incident.id))
        return CallRepair(repair, self.retrying_call) if self.retrying_call else repair


def is_waiting_for_operator(report: Report) -> bool:
    """Return whether a repair applies. An abandoned saga is `STUCK` until its last steps stop."""
    is_abandoned = bool(report.repairs) and report.repairs[-1].action is RepairAction.ABANDON
    return report.status is Status.STUCK and not is_abandoned


def list_repair_targets(
    report: Report, events: Sequence[Event], retrying_calls: Iterable[RetryingCall]
) -> list[RepairTarget]:
    """Return the open incidents, then the retrying calls. `events` are those of the open run."""
    is_active = report.status in (Status.RUNNING, Status.COMPENSATING)
    if not (is_active or is_waiting_for_operator(report)):
        return []
    calls = {call.call_number: call for call in retrying_calls}
    return [
        *map(RepairTarget, report.incidents),
        *(RepairTarget(build_retry_incident(events, call), call) for call in calls.values()),
    ]


def match_targets(
    targets: list[RepairTarget], call: int | str | None, incident_id: str = ""
) -> list[RepairTarget]:
    """Return the matching open incidents or, if there is none, the matching retrying calls."""
    matches = [
        target
        for target in targets
        if call in (None, target.incident.call, str(target.incident.call), target.incident.name)
        and incident_id in ("", target.incident.id)
    ]
    return [target for target in matches if not target.retrying_call] or matches


def select_targets(
    report: Report, targets: list[RepairTarget], request: RepairRequest
) -> list[RepairTarget]:
    """Return the one target of `request`, or every retrying call for `retry`. Raise `Refused`."""
    action, incident_id = request.repair.action, request.repair.incident_id
    if not targets:
        raise Refused(
            f"{action} requires status STUCK with an open incident, or a call that is retrying; "
            f"saga {report.id!r} is {report.status}{_HINTS.get(report.status, '')}"
        )
    matches = match_targets(targets, request.call, incident_id)
    if len(matches) == 1 or (matches and action is RepairAction.ABANDON):
        return matches[:1]
    if matches and matches[0].retrying_call and action is RepairAction.RETRY:
        return matches
    if incident_id and not matches:
        raise Refused(
            f"incident={incident_id!r} is not open in saga {report.id!r}; "
            "read its report for the current incidents"
        )
    problem = f"call={request.call!r} is not stuck or retrying"
    if matches:
        problem = f"several steps are {'retrying' if matches[0].retrying_call else 'stuck'}"
    raise Refused(f"saga {report.id!r}: {problem}; choose a call from {format_calls(targets)}")


def format_calls(targets: list[RepairTarget]) -> str:
    incidents = [target.incident for target in targets[:_MAX_LISTED_CALLS]]
    return ", ".join(f"{incident.call} ({incident.name})" for incident in incidents)
