"""Child sagas and recoveries in this process. They share the loop of their parent."""

import asyncio
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from sagas.definitions.errors import UsageError
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.serialization import Json
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.definitions.step import Step
from sagas.engine.events import IncidentOpened, SavedStack, StackEntry
from sagas.engine.execution import SagaExecution
from sagas.engine.failures import Blocked
from sagas.engine.runtime import ChildHandle, ChildState, Request
from sagas.engine.saved_stack import get_saga_entry_name
from sagas.runtimes.process.loop import SagaLoop


class Workflow(Protocol):
    """A `ProcessRuntime`: a saga or a recovery."""

    loop: SagaLoop
    definition: SagaDefinition[..., Any]
    saga_id: str
    workflow_id: str
    seed: str
    args: Sequence[Json]
    execution: SagaExecution | None
    task: asyncio.Task[ChildState]
    parent: Workflow | None
    request: Request | None
    """The request of `parent` that started it."""
    steps: dict[str, Step[..., Any]]

    def cancel_saga(self) -> None: ...

    def start_child(self, request: Request) -> Workflow: ...

    def start_recovery(self, stack: SavedStack, parent: Workflow | None) -> Workflow: ...


class ProcessChildren:
    """The `ChildRuntime` of `owner`."""

    def __init__(self, owner: Workflow) -> None:
        self._owner = owner
        self._workflows: dict[str, Workflow] = owner.loop.workflows

    def check_child(self, saga: SagaDefinition[..., Any]) -> None:
        if not self._owner.loop.resolve_saga:
            require_saga_code(saga)

    async def start_child(self, request: Request, *, replaces_run: bool) -> ChildHandle | None:
        if request.event.child_id in self._workflows and not replaces_run:
            return None
        return _build_handle(self._owner.start_child(request))

    async def start_recovery(self, request: Request, stack: SavedStack) -> ChildHandle | None:
        status = (await self.inspect_recovery(stack)).status
        if status and (status.is_open or status is Status.COMPLETED):
            return None
        earlier = self._workflows.get(get_recovery_id(stack.saga_id, stack.run_id))
        if earlier and earlier.execution and not stack.should_confirm:
            stack = replace(stack, entries=earlier.execution.state.stack.get_pending_entries())
        source = self._workflows[stack.saga_id]
        return _build_handle(source.start_recovery(stack, self._owner))

    async def inspect_child(self, request: Request, *, should_cancel: bool) -> ChildState:
        assert request.event.child_id
        child = self._workflows.get(request.event.child_id)
        if child is None:
            return ChildState(None)
        state = _get_state(child)
        if recovery := self._workflows.get(get_recovery_id(child.saga_id, child.seed)):
            recovered = _get_state(recovery)
            is_done = recovered.status is Status.COMPLETED
            state = ChildState(Status.COMPENSATED if is_done else recovered.status)
            state.cause = recovery.execution.state.cause if recovery.execution else recovered.cause
        if child.request and child.parent:
            state.key, state.parent_id = child.request.policy.key, child.parent.saga_id
            state.is_superseded = (
                state.status in ROLLED_BACK
                and child.parent is not self._owner
                and child.parent.workflow_id == self._owner.workflow_id
                and state.key != request.policy.key
            )
        state.saga_name, state.args = child.definition.name, [arg.decode() for arg in child.args]
        if should_cancel and state.key == request.policy.key:
            child.cancel_saga()
        return state

    async def inspect_recovery(self, stack: SavedStack) -> ChildState:
        recovery = self._workflows.get(get_recovery_id(stack.saga_id, stack.run_id))
        return _get_state(recovery) if recovery else ChildState(None)

    async def save_stack(self, entries: list[StackEntry], *, is_page: bool) -> SavedStack:
        owner = self._owner
        run_id = str(uuid.uuid4()) if is_page else owner.seed
        name, now = owner.definition.name, owner.loop.time()
        return SavedStack(name, owner.saga_id, run_id, entries, now, is_page)

    def notify_parent(self, incident: IncidentOpened | None) -> None:
        owner = self._owner
        if owner.parent and (execution := owner.parent.execution):
            owner.loop.call_soon(execution.update_child_incident, owner.workflow_id, incident)

    def get_steps(self) -> Mapping[str, Step[..., Any]]:
        saga = self._owner.definition
        return self._owner.steps | {get_saga_entry_name(saga.name): saga.step}


def require_saga_code(saga: SagaDefinition[..., Any]) -> None:
    """Raise `UsageError` if `saga` is a stub, whose empty body would complete without an effect."""
    if saga.is_stub:
        raise UsageError(
            f"saga {saga.name} is a stub of a saga that only its own worker can run; "
            f"in a test, mock it: harness.mock({saga.fn.__name__}, ...)"
        )


def _build_handle(child: Workflow) -> ChildHandle:
    async def wait_for_close() -> ChildState | None:
        try:
            return await child.task
        except Blocked as error:
            # No deploy can unblock a child in this process, so its parent is blocked too.
            raise Blocked(f"in child saga {child.saga_id!r}: {error}") from error.__cause__

    return ChildHandle(
        child.workflow_id, child.loop.create_task(wait_for_close()), child.cancel_saga
    )


def _get_state(workflow: Workflow) -> ChildState:
    if not workflow.task.done():
        return ChildState(Status.RUNNING)
    state = workflow.task.result()
    return ChildState(state.status, state.result, state.cause, state.saved_stack)
