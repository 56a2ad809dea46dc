"""The rules of a saga that `resume` has continued in a new run.

The calls that had failed are retried once more, under their keys. The deadline applies only after
the saga has repeated the calls of the earlier run, so that its rollback includes them.
"""

import asyncio
from dataclasses import dataclass, field

from sagas.definitions.report import Phase, RepairAction
from sagas.engine.event_log import EventLog
from sagas.engine.events import CallStarted, IncidentRepaired
from sagas.engine.incidents import IncidentManager
from sagas.engine.lifecycle import Lifecycle
from sagas.engine.reconciliation import Reconciler
from sagas.engine.runtime import Runtime


@dataclass(eq=False)
class Resumption:
    _runtime: Runtime
    _log: EventLog
    _lifecycle: Lifecycle
    _incidents: IncidentManager
    _reconciler: Reconciler
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _expiry_task: asyncio.Task[None] | None = None

    async def should_retry(self, call_number: int, phase: Phase) -> bool:
        """Return whether the saga was resumed after it last scheduled this failed call."""
        if self._reconciler.may_be_resumed():
            await self._reconciler.reconcile_history()
        resumed_at = self._reconciler.resumed_at
        return bool(resumed_at) and resumed_at > max(
            event.timestamp
            for event in self._log.events
            if type(event) is CallStarted
            and (event.call_number, event.phase) == (call_number, phase)
        )

    async def retry_incidents(self) -> None:
        """Call after a reset. If it is a resumption, retry the incidents that it left open."""
        open_incidents = self._log.state.open_incidents
        for incident_id, incident in list(open_incidents.items()):
            if (
                incident.call_number is not None
                and not incident.child_id  # A child's incident is repaired in that child.
                and RepairAction.RETRY in incident.actions
                and await self.should_retry(incident.call_number, incident.phase)
                and incident_id in open_incidents
                and not self._lifecycle.abandoned_result
            ):
                repair = IncidentRepaired(0, incident_id, RepairAction.RETRY, is_resumption=True)
                self._incidents.apply_repair(repair)

    async def apply_rollback_request(self) -> None:
        """Call after a reset. A saga that only waits would not read the request otherwise."""
        await self._reconciler.reconcile_history()

    def defer_expiry(self) -> bool:
        """Return whether the deadline must wait. If so, it applies after this workflow task."""
        if self._expiry_task and self._expiry_task.done():
            return False
        if not (self._reconciler.may_be_resumed() or self._reconciler.has_calls_to_repeat()):
            return False
        self._expiry_task = self._expiry_task or self._loop.create_task(
            self._expire_after_repeated_calls()
        )
        return True

    async def _expire_after_repeated_calls(self) -> None:
        await self._reconciler.reconcile_history()
        await self._runtime.sleep(0, "repeat the calls of the earlier run")
        self._loop.call_soon(self._lifecycle.expire_saga)
