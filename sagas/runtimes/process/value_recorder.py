"""Keeps the values of an in-process saga, which has no history to read them from."""

from collections.abc import Collection, Sequence

from sagas.definitions.report import Phase, Report
from sagas.definitions.serialization import Json
from sagas.engine.events import Event, IncidentOpened, IncidentRepaired
from sagas.engine.report_values import add_values
from sagas.engine.runtime import Outcome, Request


class ValueRecorder:
    def __init__(self, saga_args: Sequence[Json]) -> None:
        self._saga_args = saga_args
        self._args_by_call: dict[int, Sequence[Json]] = {}
        self._results_by_call: dict[int, Json] = {}
        self._incident_events: list[Event] = []

    def record_request(self, request: Request) -> None:
        if request.event.phase is Phase.STEP:
            self._args_by_call[request.event.call_number] = tuple(request.args)

    def record_outcome(self, request: Request, outcome: Outcome) -> None:
        if request.event.phase is Phase.STEP and outcome.result is not None:
            self._results_by_call[request.event.call_number] = outcome.result

    def record_event(self, event: Event) -> None:
        if isinstance(event, IncidentOpened | IncidentRepaired):
            self._incident_events.append(event)

    def begin_run(self, pending_call_numbers: Collection[int]) -> None:
        """Keep only the values of the calls that the report of the new run lists."""
        self._args_by_call, self._results_by_call = (
            {key: args for key, args in self._args_by_call.items() if key in pending_call_numbers},
            {
                key: data
                for key, data in self._results_by_call.items()
                if key in pending_call_numbers
            },
        )
        self._incident_events = []

    def release_values(self) -> None:
        """Free the values now. The runtime is in a reference cycle, which would retain them."""
        self._saga_args, self._args_by_call, self._results_by_call = (), {}, {}

    def add_to_report(self, report: Report) -> None:
        events = self._incident_events
        add_values(report, events, self._saga_args, self._args_by_call, self._results_by_call)
