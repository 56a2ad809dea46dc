"""Mirrors the incidents of child workflows, so that a saga is `STUCK` while a descendant is."""

import asyncio
from dataclasses import replace

from sagas.definitions.report import RepairAction
from sagas.engine.event_log import EventLog
from sagas.engine.events import CallStarted, IncidentOpened, IncidentRepaired

# Each mirrored incident adds history events. Further children are listed, and mirrored later.
_MAX_MIRRORED_INCIDENTS = 20


def get_original_incident_id(incident_id: str) -> str:
    """Return the id that a mirrored incident has in the descendant that opened it."""
    return incident_id.rpartition("/")[2]


class ChildIncidents:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._calls: dict[str, CallStarted] = {}
        """The calls in flight, by the id of their child workflow."""
        self._reported: dict[str, IncidentOpened] = {}
        self._mirrored_ids: dict[str, str] = {}

    def begin_call(self, workflow_id: str, call: CallStarted) -> None:
        self._calls.setdefault(workflow_id, call)

    def end_call(self, call: CallStarted) -> None:
        for workflow_id in [id for id, other in self._calls.items() if other is call]:
            self.update_incident(workflow_id, None)
            del self._calls[workflow_id]

    def update_call_incident(self, call: CallStarted, incident: IncidentOpened | None) -> None:
        """Replace the incident of the last child of `call`, unless another call started it."""
        for workflow_id in [id for id, other in self._calls.items() if other is call][-1:]:
            self.update_incident(workflow_id, incident)

    def update_incident(self, workflow_id: str, incident: IncidentOpened | None) -> None:
        """Replace the incident of the child `workflow_id`. A child that has closed is ignored."""
        if workflow_id not in self._calls or incident == self._reported.get(workflow_id):
            return
        now = asyncio.get_running_loop().time()
        self._reported.pop(workflow_id, None)
        if incident:
            self._reported[workflow_id] = incident
        previous_id = self._mirrored_ids.pop(workflow_id, None)
        # The next incident opens first, so that the status does not pass through RUNNING.
        for id, reported in self._reported.items():
            if id not in self._mirrored_ids and len(self._mirrored_ids) < _MAX_MIRRORED_INCIDENTS:
                self._open_incident(id, reported, now)
        if previous_id and previous_id != self._mirrored_ids.get(workflow_id):
            self._log.emit_event(IncidentRepaired(now, previous_id, RepairAction.RETRY))

    def _open_incident(self, workflow_id: str, incident: IncidentOpened, now: float) -> None:
        call = self._calls[workflow_id]
        incident_id = self._mirrored_ids[workflow_id] = f"{call.call_number}/{incident.incident_id}"
        mirrored = replace(
            incident,
            timestamp=now,
            incident_id=incident_id,
            call_number=call.call_number,
            child_id=incident.child_id or workflow_id,
        )
        if call.child_id:
            mirrored.reason = f"in child saga {call.child_id!r}: {incident.reason}"
        self._log.emit_event(mirrored)
