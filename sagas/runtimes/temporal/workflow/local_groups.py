"""Decides whether parallel steps and compensations run as local activities.

The requests of one activation are decided together, because they share one local activity. Steps
are local only if everything in flight is: a retry of the workflow task could otherwise see another
call end first. Compensations are local only after the history has the decision to roll back.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from temporalio import workflow

from sagas.definitions.report import Phase
from sagas.definitions.serialization import RuleCheck
from sagas.engine.execution import SagaExecution
from sagas.engine.runtime import Request
from sagas.runtimes.temporal.workflow.local_activity_tracker import (
    LocalActivityTracker,
    get_workflow_task_id,
)
from sagas.runtimes.temporal.workflow.task_budget import TaskBudget

# A group's marker has its input and its results, and is limited as one payload is.
_MAX_GROUP_BYTES = 1_200_000
# Fewer compensations cost less as regular activities than the wait for the first one does.
_MIN_WAITING_COMPENSATIONS = 4
_MAX_WAIT_SECONDS = 1.0


@dataclass(slots=True)
class _Group:
    is_local: asyncio.Future[bool]
    sizes: list[int] = field(default_factory=list)


class LocalGroups:
    """Admits the requests of one workflow run that prefer to be local.

    Attributes:
        is_rollback_recorded: Whether a workflow task has completed since the rollback started.
    """

    def __init__(
        self, tracker: LocalActivityTracker, budget: TaskBudget, uses_rule: RuleCheck
    ) -> None:
        self._tracker, self._budget, self._uses_rule = tracker, budget, uses_rule
        self.is_rollback_recorded = self._has_batch = False
        self._groups: dict[Phase, _Group] = {}
        self._running_task_id = 0

    def record_batch(self) -> None:
        """Format 1 cannot replay a batch, so a run that has one needs no patch marker."""
        self._has_batch = True

    @contextmanager
    def track_call(self) -> Iterator[None]:
        if not self._tracker.running_count:
            self._running_task_id = get_workflow_task_id()
        self._tracker.running_count += 1
        try:
            yield
        finally:
            self._tracker.running_count -= 1

    async def admit_request(self, execution: SagaExecution, request: Request, size: int) -> bool:
        """Return whether `request`, whose input has `size` bytes, is to run locally."""
        phase, tracker = request.event.phase, self._tracker
        if not (tracker.can_run_locally() if phase is Phase.STEP else tracker.is_enabled):
            return False
        if request.is_only_call:
            return self._budget.try_reserve_local_call(size)
        if not (self._has_batch or self._uses_rule("local-groups")):
            return False
        if group := self._groups.get(phase):
            group.sizes.append(size)
            return await group.is_local
        return await self._lead_group(execution, phase, size)

    async def _lead_group(self, execution: SagaExecution, phase: Phase, size: int) -> bool:
        group = self._groups[phase] = _Group(execution.closed.get_loop().create_future(), [size])
        await workflow.wait_condition(lambda: True)  # Until every other task is blocked.
        del self._groups[phase]
        if phase is Phase.STEP:
            is_safe = execution.count_tasks() == len(group.sizes) + self._tracker.running_count
        elif self.is_rollback_recorded or len(group.sizes) <= _MIN_WAITING_COMPENSATIONS:
            is_safe = self.is_rollback_recorded
        else:
            execution.closed.get_loop().create_task(self._decide_after_record(group))
            return False
        is_local = is_safe and self._try_reserve(group.sizes)
        group.is_local.set_result(is_local)
        return is_local

    async def _decide_after_record(self, group: _Group) -> None:
        """The first compensation of `group` records the decision. The others wait for it."""
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: self.is_rollback_recorded,
                timeout=_MAX_WAIT_SECONDS,
                timeout_summary="record the rollback before local compensations",
            )
        self.is_rollback_recorded = True
        group.is_local.set_result(self._try_reserve(group.sizes[1:]))

    def _try_reserve(self, sizes: list[int]) -> bool:
        # Two local activities of different workflow tasks may replay out of order.
        is_overlapping = (
            self._tracker.running_count and self._running_task_id != get_workflow_task_id()
        )
        return (
            self._tracker.can_run_locally()
            and not is_overlapping
            and (len(sizes) == 1 or sum(sizes) <= _MAX_GROUP_BYTES)
            and self._budget.try_reserve_local_call(sum(sizes))
        )
