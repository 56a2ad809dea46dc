"""Routes the child workflows of a `TemporalHarness` to its own workers, or to their mocks."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any

from temporalio import worker, workflow
from temporalio.common import RawValue, RetryPolicy

from sagas.definitions.saga import SagaDefinition
from sagas.definitions.saga_ids import get_recovered_saga_id
from sagas.definitions.step import Step
from sagas.runtimes.temporal.history.names import RECOVERY_WORKFLOW
from sagas.testing.mocks import MockRegistry

_MOCK_QUEUE_SUFFIX = ":mocks"
_MOCK_TIMEOUT = timedelta(days=1)  # The step's own timeout applies to the workflow.


@workflow.defn(dynamic=True, sandboxed=False)
class MockWorkflow:
    """Replaces a workflow step by the activity of that name, to which the mock is applied."""

    @workflow.run
    async def run(self, args: Sequence[RawValue]) -> RawValue:
        info = workflow.info()
        result: RawValue = await workflow.execute_activity(
            info.workflow_type,
            args=args,
            task_queue=info.task_queue.removesuffix(_MOCK_QUEUE_SUFFIX),
            result_type=RawValue,
            activity_id=info.workflow_id,
            start_to_close_timeout=_MOCK_TIMEOUT,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
        return result


class ChildRouter:
    """Selects the task queue of each child workflow. Replay does not compare task queues.

    Args:
        mock_registry: Decides which children are mocked.
        start_worker: Called on the test's event loop, once for each task queue. It starts a worker
            for a saga, or for `MockWorkflow` if the saga is `None`.

    Attributes:
        served_workflow_names: The workflows that the test passed to `serve()`.
        parent_ids: The id of the calling saga, by the workflow id of a mocked workflow step.
    """

    def __init__(
        self,
        mock_registry: MockRegistry,
        start_worker: Callable[[str, SagaDefinition[..., Any] | None], object],
    ) -> None:
        self._mock_registry, self._start_worker = mock_registry, start_worker
        self._loop = asyncio.get_running_loop()
        self._task_queues_by_saga_id: dict[str, str] = {}
        self.served_workflow_names: Collection[str | None] = ()
        self.parent_ids: dict[str, str] = {}

    def route_saga(self, saga: SagaDefinition[..., Any], saga_id: str) -> str:
        """Return the task queue for `saga_id`, and request its worker. Any thread may call this."""
        task_queue = f"{saga.name[:100]}-{id(saga.fn):x}"
        self._task_queues_by_saga_id[saga_id] = task_queue
        self._loop.call_soon_threadsafe(self._start_worker, task_queue, saga)
        return task_queue

    def route_child(
        self, input: worker.StartChildWorkflowInput, step: Step[..., Any] | None
    ) -> None:
        """Set `input.task_queue`. `step` is the workflow step of that name, if there is one."""
        info, mocks = workflow.info(), self._mock_registry
        if input.workflow == RECOVERY_WORKFLOW:
            input.task_queue = self._task_queues_by_saga_id.get(get_recovered_saga_id(input.id))
        elif saga := mocks.sagas_by_name.get(input.workflow):
            input.task_queue = self.route_saga(mocks.resolve_saga(saga), input.id)
        elif step and step.name in self.served_workflow_names and not mocks.is_mocked(step):
            input.task_queue = None
        elif step:
            self.parent_ids[input.id] = info.workflow_id
            input.task_queue = info.task_queue + _MOCK_QUEUE_SUFFIX
            self._loop.call_soon_threadsafe(self._start_worker, input.task_queue, None)
