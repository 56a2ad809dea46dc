"""The events of a running saga."""

from sagas.definitions.report import Report
from sagas.engine.events import Event, IncidentOpened, IncidentRepaired
from sagas.engine.report_builder import build_report
from sagas.engine.runtime import Runtime
from sagas.engine.state import SagaState


class EventLog:
    """Applies each event to `state`, keeps it, and passes it to the runtime."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.events: list[Event] = []
        self.state = SagaState()
        self._reported_incident: IncidentOpened | None = None

    def emit_event(self, event: Event, *, is_implied: bool = False) -> None:
        """Emit `event`. If `is_implied`, Temporal's own events imply it, so it is not stored."""
        self.state.apply_event(event)
        self.events.append(event)
        self._runtime.record_event(event, is_implied)
        if type(event) in (IncidentOpened, IncidentRepaired):
            incident = next(iter(self.state.open_incidents.values()), None)
            if incident is not self._reported_incident:
                self._reported_incident = incident
                self._runtime.children.notify_parent(incident)

    def build_report(self) -> Report:
        return build_report(self._runtime.saga_id, self._runtime.saga_name, self.events)
