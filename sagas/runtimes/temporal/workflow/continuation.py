"""`workflow.continue_as_new`: closes the open saga, and passes a `CarriedState` to the new run."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from temporalio import worker, workflow
from temporalio.common import RawValue, TypedSearchAttributes

from sagas.definitions.serialization import NULL
from sagas.definitions.status import Status
from sagas.engine.execution import SagaExecution
from sagas.engine.failures import unwrap_group
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.composition import add_cancellation
from sagas.runtimes.temporal.history.memo import split_carried_state
from sagas.runtimes.temporal.history.payloads import extract_json, wrap_json
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE, STATUS_ATTRIBUTE
from sagas.runtimes.temporal.worker_context import get_worker_context
from sagas.runtimes.temporal.workflow.run_chain import get_run_chain
from sagas.runtimes.temporal.workflow.runtime import TemporalRuntime, get_current_runtime

_INPUT_ATTRIBUTE = "__sagas_input__"
"""Holds the `ContinueAsNewInput` on a `ContinueAsNewError`."""


class Continuation:
    """Connects one saga or `transaction()` block to the previous run and to the next.

    Attributes:
        request: The `continue_as_new` that the body called, if it was accepted.
    """

    def __init__(self, runtime: TemporalRuntime, execution: SagaExecution) -> None:
        self._runtime, self._execution, self._chain = runtime, execution, get_run_chain()
        self.request: workflow.ContinueAsNewError | None = None
        if self._chain.has_earlier_effects:
            execution.inherit_effects()

    async def load_signals(self) -> None:
        """Call before the body starts."""
        chain = self._chain
        if chain.has_carried_signals:
            if self._runtime.uses_rule("carried-signals"):
                await chain.load_signals()
            else:
                chain.discard_carried_signals()

    def accept_request(self, error: BaseException) -> bool:
        """Return whether the body's exception `error` is a request to continue as new.

        Raises:
            UsageError: It is, and a compensation is pending.
        """
        request = unwrap_group(error)
        if not isinstance(request, workflow.ContinueAsNewError):
            return False
        if request is not error and not self._runtime.uses_rule("continue-from-task-group"):
            return False
        self._execution.check_can_continue_as_new()
        self._execution.suspend_signal_waits()
        self.request = request
        return True

    async def record_close(self) -> None:
        """Call after the saga has closed. It does not return if a handler continues as new."""
        chain, execution = self._chain, self._execution
        chain.abandonment = execution.state.abandonment or chain.abandonment
        if execution.state.status is not Status.COMPLETED:
            return
        # A block that ends without continuing is a whole saga, and the next block is another.
        if self.request or chain.is_handler_continuing:
            chain.has_applied_effects |= execution.has_applied_effects()
        if chain.is_handler_continuing:
            await asyncio.get_running_loop().create_future()


class ContinuationInterceptor(worker.WorkflowInboundInterceptor):
    """Delays each request until no saga is open, and then repeats it with the `CarriedState`."""

    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        self._next_outbound = outbound
        super().init(_InputRecorder(outbound))

    async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        try:
            return await super().execute_workflow(input)
        except workflow.ContinueAsNewError as request:
            runtime = get_current_runtime()
            # Another task or a handler has a `transaction()` block open.
            if runtime and runtime.transaction_lock.locked() and runtime.uses_rule("await-block"):
                await runtime.transaction_lock.acquire()
            await self._continue_as_new(request)

    async def handle_signal(self, input: worker.HandleSignalInput) -> None:
        try:
            await super().handle_signal(input)
        except workflow.ContinueAsNewError as request:
            runtime = get_current_runtime()
            if runtime is None or await _complete_open_saga(runtime):
                await self._continue_as_new(request)

    async def _continue_as_new(self, request: workflow.ContinueAsNewError) -> NoReturn:
        runtime, memo = get_current_runtime(), workflow.info().raw_memo
        if runtime is None and names.CARRIED_STATE_MEMO_KEY not in memo:
            raise request
        chain = get_run_chain()
        with suppress(asyncio.CancelledError):  # A cancellation that was too late for the saga.
            await asyncio.sleep(0)
        await chain.load_signals()
        if runtime:
            payloads = workflow.payload_converter().to_payloads(
                vars(request)[_INPUT_ATTRIBUTE].args
            )
            with suppress(asyncio.CancelledError):
                await runtime.task_budget.reserve_closing_command(item.data for item in payloads)
        # The SDK passes the signals that have no handler to a dynamic one, each in a new task.
        if workflow.get_dynamic_signal_handler() is None:
            workflow.set_dynamic_signal_handler(_buffer_signal)
        await workflow.wait_condition(lambda: True)
        if runtime and runtime.execution:
            chain.signals |= runtime.execution.take_queued_signals()
        input: worker.ContinueAsNewInput = vars(request)[_INPUT_ATTRIBUTE]
        state, headers = split_carried_state(
            chain.build_next_state(), input.headers, get_worker_context().has_codec
        )
        input = replace(input, memo=_build_memo(input, state), headers=headers)
        if input.args and isinstance(input.args[-1], RawValue):
            *args, last = input.args
            if runtime and runtime.is_cancel_requested():  # It may have arrived since the close.
                data = add_cancellation(last.payload.data)
                input.args = [*args, last if data == last.payload.data else wrap_json(data)]
        if chain.abandonment and input.search_attributes:
            input.search_attributes = _add_saga_attributes(input.search_attributes)
        if runtime and chain.has_applied_effects and not chain.abandonment:
            _unset_status_attribute(runtime)
        self._next_outbound.continue_as_new(input)


class _InputRecorder(worker.WorkflowOutboundInterceptor):
    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        try:
            super().continue_as_new(input)
        except workflow.ContinueAsNewError as request:
            vars(request)[_INPUT_ATTRIBUTE] = input
            raise


async def _complete_open_saga(runtime: TemporalRuntime) -> bool:
    """Close the open saga for a signal handler. Return whether the handler may continue as new."""
    execution, chain = runtime.execution, get_run_chain()
    if execution is None or execution.closed.done():
        return True
    if not runtime.uses_rule("continue-from-handler"):
        return True
    chain.is_handler_continuing = True
    result = await execution.complete_from_handler()
    chain.is_handler_continuing = result.status is Status.COMPLETED
    return chain.is_handler_continuing


def _buffer_signal(name: str, values: Sequence[RawValue]) -> None:
    get_run_chain().signals.setdefault(name, []).append(extract_json(values[0]) if values else NULL)


def _build_memo(input: worker.ContinueAsNewInput, state: RawValue) -> dict[str, Any]:
    """Temporal copies the current memo only if the request has none, so this copies it."""
    memo = {key: RawValue(payload) for key, payload in workflow.info().raw_memo.items()}
    memo.pop(names.RECORD_MEMO_KEY, None)
    memo.pop(names.FULL_RECORD_MEMO_KEY, None)
    if input.memo:
        is_same_saga = input.workflow in (None, workflow.info().workflow_type)
        kept_keys = [names.PARENT_MEMO_KEY, *[names.OPTIONS_MEMO_KEY] * is_same_saga]
        memo = {key: memo[key] for key in kept_keys if key in memo} | dict(input.memo)
    return memo | {names.CARRIED_STATE_MEMO_KEY: state}


def _unset_status_attribute(runtime: TemporalRuntime) -> None:
    """The new run inherits the attribute, and would be listed as `COMPLETED` if interrupted."""
    is_set = workflow.info().typed_search_attributes.get(STATUS_ATTRIBUTE) is not None
    if is_set and runtime.uses_rule("unset-status"):
        workflow.upsert_search_attributes([STATUS_ATTRIBUTE.value_unset()])


def _add_saga_attributes(requested: Any) -> Any:
    """Add the attributes that list the saga to the `requested` ones, which replace the current."""
    current = workflow.info().typed_search_attributes
    pairs = [pair for pair in current if pair.key in (SAGA_ATTRIBUTE, STATUS_ATTRIBUTE)]
    if isinstance(requested, TypedSearchAttributes):
        return requested.updated(*pairs)
    return {**requested, **{pair.key.name: [pair.value] for pair in pairs}}
