"""The `ChildRuntime` of one workflow: child workflows, stored pages and the link to its parent."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from pydantic_core import to_json
from temporalio import exceptions, workflow
from temporalio.common import (
    RawValue,
    SearchAttributePair,
    TypedSearchAttributes,
    WorkflowIDReusePolicy,
)

from sagas.definitions.context import running_body
from sagas.definitions.saga import SagaDefinition, SagaStep
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.serialization import Json
from sagas.definitions.status import Status
from sagas.definitions.step import Step
from sagas.engine.events import CallStarted, IncidentOpened, SavedStack, StackEntry
from sagas.engine.failures import Failure, serialize_exception
from sagas.engine.runtime import ChildHandle, ChildState, Request
from sagas.engine.saga_run import ParentCall, hash_arguments
from sagas.engine.saved_stack import get_saga_entry_name
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.composition import (
    CHILD_INCIDENT,
    CHILD_QUERY,
    ChildIncident,
    ChildQuery,
    read_child_result,
    read_child_state,
)
from sagas.runtimes.temporal.history.failure_conversion import convert_temporal_error
from sagas.runtimes.temporal.history.payloads import extract_external_json, extract_json, wrap_json
from sagas.runtimes.temporal.history.schema import (
    RECOVERY_INPUT,
    RecoveryInput,
    StackPage,
    read_record,
    write_record,
)
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE
from sagas.runtimes.temporal.history.stack_pages import serialize_stack_page
from sagas.runtimes.temporal.ui.summaries import get_child_display_options
from sagas.runtimes.temporal.worker_context import WorkerContext
from sagas.runtimes.temporal.workflow.overrides import build_overrides_memo
from sagas.runtimes.temporal.workflow.scheduling import build_external_arguments
from sagas.runtimes.temporal.workflow.task_budget import TaskBudget

_OVERHEAD_BYTES_PER_COMMAND = 1_500
_OVERHEAD_BYTES_PER_INSPECTION = 1_000
_MAX_JSON_PAGE_BYTES = 500_000


class TemporalChildren:
    """Starts the children of the current workflow.

    Attributes:
        parent_call: The call of the saga that started this workflow, if one did.
        was_reset: Set this at a reset. The new run may never be told that a child has closed.
    """

    def __init__(
        self,
        saga_name: str,
        saga_id: str,
        worker: WorkerContext,
        task_budget: TaskBudget,
        execute_internal_activity: Callable[..., Awaitable[Json]],
    ) -> None:
        self._saga_name, self._saga_id, self._worker = saga_name, saga_id, worker
        self._task_budget, self._execute_internal_activity = task_budget, execute_internal_activity
        self._info = workflow.info()
        self._root_id = saga_id
        self._open_children: dict[asyncio.Future[ChildState | None], None] = {}
        self._reset_watcher: asyncio.Task[None] | None = None
        self._signal_lock, self._inspection_lock = asyncio.Lock(), asyncio.Lock()
        self.parent_call: ParentCall | None = None
        self.was_reset = False
        if self._info.parent and (payload := self._info.raw_memo.get(names.PARENT_MEMO_KEY)):
            self._read_parent_call(extract_json(RawValue(payload)))

    def check_child(self, saga: SagaDefinition[..., Any]) -> None:
        build_overrides_memo(saga)

    async def start_child(self, request: Request, *, replaces_run: bool) -> ChildHandle | None:
        step, child_id = request.definition, request.event.child_id
        assert isinstance(step, Step)
        assert child_id
        options: dict[str, Any]
        if isinstance(step, SagaStep):
            request.policy.root_id = self._root_id
            options = self._build_saga_options(step.name, **step.saga.request_options)
            options["args"] = list(map(wrap_json, request.args))
            options["memo"] = options.get("memo", {}) | (build_overrides_memo(step.saga) or {})
        else:
            # It has no rollback of its own, so it stops with the saga, as an activity does.
            options = {
                "args": build_external_arguments(request),
                "parent_close_policy": workflow.ParentClosePolicy.TERMINATE,
                "execution_timeout": _get_execution_timeout(step, request),
            }
        return await self._start_workflow(request, step.name, child_id, replaces_run, **options)

    async def start_recovery(self, request: Request, stack: SavedStack) -> ChildHandle | None:
        recovery_input = RecoveryInput(
            stack.saga_name, stack.saga_id, stack.run_id, [], f"saga {self._saga_id}"
        )
        if stack.entries is not None or stack.is_page:
            recovery_input.saved_stack = stack

        async def start_workflow() -> ChildHandle | None:
            args = [RECOVERY_INPUT.to_payload(recovery_input)]
            await self._reserve_bytes(args[0])
            return await self._start_workflow(
                request,
                names.RECOVERY_WORKFLOW,
                get_recovery_id(stack.saga_id, stack.run_id),
                bool(recovery_input.earlier_run_ids),
                args=args,
                **self._build_saga_options(stack.saga_name),
            )

        if handle := await start_workflow():
            return handle
        recovery_input.earlier_run_ids = (await self.inspect_recovery(stack)).earlier_run_ids
        return await start_workflow() if recovery_input.earlier_run_ids else None

    async def inspect_child(self, request: Request, *, should_cancel: bool) -> ChildState:
        assert request.event.child_id
        key = None if request.is_external else request.policy.key
        query = ChildQuery(request.event.child_id, key, should_cancel)
        if isinstance(request.definition, SagaStep):
            query.saga_name, query.digest = request.definition.name, hash_arguments(request.args)
        return await self._inspect_workflow(query)

    async def inspect_recovery(self, stack: SavedStack) -> ChildState:
        return await self._inspect_workflow(
            ChildQuery(get_recovery_id(stack.saga_id, stack.run_id))
        )

    async def save_stack(self, entries: list[StackEntry], *, is_page: bool) -> SavedStack:
        stack = SavedStack(self._saga_name, self._saga_id, self._info.run_id, entries)
        stack.timestamp = workflow.time()
        if payload := self._info.raw_memo.get(names.OPTIONS_MEMO_KEY):
            stack.overrides = extract_json(RawValue(payload)).decode()
        if not is_page:
            return stack
        running_body.set(None)  # The child workflow is not a raw command of the saga.
        stack.run_id, stack.is_page = str(workflow.uuid4()), True
        page = serialize_stack_page(
            StackPage(entries, len(entries), 0, False, Failure("")), _MAX_JSON_PAGE_BYTES
        )
        await self._reserve_bytes(page)
        await workflow.start_child_workflow(
            names.PAGE_WORKFLOW,
            args=[page, wrap_json(to_json([self._saga_id, self._root_id]))],
            id=names.get_page_workflow_id(stack.run_id),
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            static_summary=f"stores {len(entries):,} pending compensations",
        )
        return replace(stack, entries=None)

    def notify_parent(self, incident: IncidentOpened | None) -> None:
        if self.parent_call:
            asyncio.get_running_loop().create_task(self._signal_parent(incident))

    def get_steps(self) -> Mapping[str, Step[..., Any]]:
        steps = {step.name: step for step in self._worker.steps.values()}
        if saga := self._worker.sagas.get(self._saga_name):
            steps[get_saga_entry_name(saga.name)] = saga.step
        return steps

    def _read_parent_call(self, data: Json) -> None:
        record = read_record(data, is_required=True)
        assert record
        assert record.policy
        (call,) = record.get_events()
        assert isinstance(call, CallStarted)
        self.parent_call = ParentCall(call.compensation is not None, record.policy.max_result_bytes)
        self.parent_call.lock_owners = record.policy.lock_owners
        if call.compensation and record.policy.root_id:
            self._root_id = record.policy.root_id

    def _build_saga_options(self, saga_name: str, **options: Any) -> dict[str, Any]:
        # A child outlives a terminated parent, whose recovery or resumption takes it over.
        options["parent_close_policy"] = workflow.ParentClosePolicy.ABANDON
        if self._info.typed_search_attributes.get(SAGA_ATTRIBUTE) is not None:
            pair: SearchAttributePair[Any] = SearchAttributePair(SAGA_ATTRIBUTE, saga_name)
            pairs = [*options.get("search_attributes", ()), pair]
            options["search_attributes"] = TypedSearchAttributes(pairs)
        return options

    async def _reserve_bytes(self, value: RawValue) -> None:
        size = self._task_budget.get_stored_size([value.payload.data])
        await self._task_budget.reserve_bytes(size + _OVERHEAD_BYTES_PER_COMMAND)

    async def _start_workflow(
        self,
        request: Request,
        workflow_type: str,
        workflow_id: str,
        replaces_run: bool,
        memo: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> ChildHandle | None:
        policy = WorkflowIDReusePolicy.REJECT_DUPLICATE
        if replaces_run:
            policy = WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY
            if isinstance(request.definition, SagaStep) and request.event.child_id == workflow_id:
                # A recovery may have compensated it, after its workflow had completed.
                policy = WorkflowIDReusePolicy.ALLOW_DUPLICATE
        # Without a codec, the context is in a header, which is not listed as the memo is.
        call = request.event if self._worker.has_codec else replace(request.event, context=None)
        try:
            handle = await workflow.start_child_workflow(
                workflow_type,
                id=workflow_id,
                task_queue=request.task_queue,
                result_type=RawValue,
                id_reuse_policy=policy,
                # The history of the parent and the child both read the call from here.
                memo={
                    **(memo or {}),
                    names.PARENT_MEMO_KEY: write_record([call], request.policy),
                },
                **get_child_display_options(request),
                **options,
            )
        except exceptions.WorkflowAlreadyStartedError:
            return None
        closed: asyncio.Future[ChildState | None] = handle.get_loop().create_future()
        handle.add_done_callback(partial(self._resolve_child, request, closed))
        self._open_children[closed] = None
        self._reset_watcher = self._reset_watcher or asyncio.create_task(self._watch_resets())
        return ChildHandle(workflow_id, closed, handle.cancel)

    def _resolve_child(
        self, request: Request, closed: asyncio.Future[ChildState | None], task: asyncio.Future[Any]
    ) -> None:
        error = None if task.cancelled() else task.exception()
        self._open_children.pop(closed, None)
        if task.cancelled() or closed.done():  # An eviction, or a reset.
            return
        if isinstance(error, exceptions.ChildWorkflowError):
            closed.set_result(_convert_error(request, error.cause or error))
        elif error is None:
            data, stack = (
                (extract_external_json if request.is_external else extract_json)(task.result()),
                None,
            )
            if isinstance(request.definition, SagaStep) and request.event.compensation:
                data, stack = read_child_result(data)
            state = ChildState(Status.COMPLETED, data.decode(), saved_stack=stack)
            if names.CANCELLED_METADATA_KEY in task.result().payload.metadata:
                state.cause = serialize_exception(asyncio.CancelledError())
            closed.set_result(state)
        else:
            closed.set_result(None)

    async def _watch_resets(self) -> None:
        while True:
            await workflow.wait_condition(lambda: self.was_reset)
            self.was_reset, children, self._open_children = False, self._open_children, {}
            for closed in children:
                closed.set_result(None)

    async def _inspect_workflow(self, query: ChildQuery) -> ChildState:
        async with self._inspection_lock:  # Concurrent local activities may replay out of order.
            await self._task_budget.reserve_bytes(_OVERHEAD_BYTES_PER_INSPECTION)
            data = await self._execute_internal_activity(
                names.INSPECT_CHILD_ACTIVITY, CHILD_QUERY.to_payload(query)
            )
            # Counted twice, so that a task that has one large result gets no second one.
            self._task_budget.add_sent_bytes(2 * self._task_budget.get_stored_size([data]))
        return read_child_state(data)

    async def _signal_parent(self, incident: IncidentOpened | None) -> None:
        running_body.set(None)  # The signal is not a raw command of the saga.
        assert self._info.parent
        parent = workflow.get_external_workflow_handle(self._info.parent.workflow_id)
        message = CHILD_INCIDENT.to_payload(ChildIncident(self._info.workflow_id, incident))
        async with self._signal_lock:  # The server may reorder signals that are in flight.
            with suppress(exceptions.FailureError):  # The parent has closed.
                await parent.signal(names.CHILD_INCIDENT_SIGNAL, message)


def _get_execution_timeout(step: Step[..., Any], request: Request) -> timedelta | None:
    """The defaults for activities do not apply, because a workflow may run for years."""
    timeouts = [step.settings.timeout] if step.settings.timeout else []
    if any(retry and retry.within for retry in (step.settings.retry, *step.call_retries)):
        timeouts.append(request.policy.remaining_seconds)
    return timedelta(seconds=min(timeouts)) if timeouts else None


def _convert_error(request: Request, error: BaseException) -> ChildState:
    state = ChildState(Status.INTERRUPTED, cause=convert_temporal_error(error))
    is_saga = isinstance(request.definition, SagaStep)
    if isinstance(error, exceptions.ApplicationError):
        is_rolled_back = is_saga and error.type == names.ROLLED_BACK_ERROR_TYPE
        state.status = Status.COMPENSATED if is_rolled_back else Status.FAILED
        state.is_non_retryable = error.non_retryable
    elif is_saga and isinstance(error, exceptions.CancelledError):
        state.status = Status.COMPENSATED
    elif isinstance(error, exceptions.ActivityError) and error.cause:
        return _convert_error(replace(request, definition=None), error.cause)
    return state
