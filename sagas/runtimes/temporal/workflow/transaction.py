"""`transaction()`: a saga as a block in an application's own workflow class."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Unpack

from temporalio import workflow

from sagas.definitions.context import running_body
from sagas.definitions.errors import Failed, UsageError
from sagas.definitions.saga_options import SAGA_VALIDATORS, SagaSettings, TransactionOptions
from sagas.definitions.status import Status
from sagas.definitions.validation import validate_options
from sagas.engine.execution import SagaExecution
from sagas.engine.failures import Blocked
from sagas.engine.lifecycle import SagaResult
from sagas.engine.saga_context import SagaContext
from sagas.runtimes.temporal.workflow.closing import fail_workflow_task
from sagas.runtimes.temporal.workflow.continuation import Continuation
from sagas.runtimes.temporal.workflow.handlers import Handlers
from sagas.runtimes.temporal.workflow.runtime import TemporalRuntime, get_current_runtime

RESULT_ATTRIBUTE = "__sagas_result__"
"""Holds the `SagaResult` on the exception that a transaction raises when it does not complete."""


@asynccontextmanager
async def transaction(
    *, independent: bool = False, **options: Unpack[TransactionOptions]
) -> AsyncIterator[None]:
    """Run a block of a `@workflow.defn` class as a saga.

    If an exception propagates out of the block, its steps are compensated and the exception is
    re-raised. The blocks of one workflow run one at a time. Inside another block or a saga, the
    block is a savepoint, unless it is `independent`.

    Args:
        independent: Whether a block inside a saga has its own compensation stack and pivot. Its
            steps are final once it ends. The saga must have no pending compensation, and its other
            steps wait for the block to end.
        **options: Any option of `saga` except `name`, `task_queue` and `local`.

    Yields:
        None.

    Raises:
        TimeoutError: The `deadline` passed, and the steps were compensated.
        Failed: The transaction was abandoned, or its body raised `Rejected` after the pivot, or it
            rolled back after an earlier run continued as new inside a block with side effects.
        UsageError: The caller is not workflow code, or the worker has no `Plugin`, or the
            block is `independent` and the saga has a pending compensation.
        DefinitionError: An option is unknown or invalid.
    """
    problems: list[str] = []
    if type(independent) is not bool:
        problems.append(f"independent={independent!r} must be True or False")
    validated = validate_options(
        "transaction", options, TransactionOptions, SAGA_VALIDATORS, problems
    )
    if isinstance(context := running_body.get(), SagaContext):
        open_block = (
            context.open_independent_transaction if independent else context.open_nested_saga
        )
        async with open_block(validated):
            yield
        return
    if independent and context:
        raise UsageError("transaction(independent=True) cannot be used in a compensation")
    if not workflow.in_workflow():
        raise UsageError("transaction() works only in a Temporal workflow; use @saga elsewhere")
    runtime = get_current_runtime()
    if runtime is None:
        runtime = TemporalRuntime(workflow.info().workflow_type, records_lifecycle_events=True)
        Handlers().register_handlers()
    async with runtime.transaction_lock:
        execution = runtime.create_execution(SagaSettings(workflow.info().task_queue, **validated))
        continuation = Continuation(runtime, execution)
        execution.open_saga(asyncio.get_running_loop().time())
        error: BaseException | None = None
        with _intercept_cancellation(runtime, execution):
            try:
                await continuation.load_signals()
                try:
                    with execution.root_context.activate_scope():
                        yield
                except (workflow.ContinueAsNewError, BaseExceptionGroup) as raised:
                    if not continuation.accept_request(raised):
                        raise
            except GeneratorExit:
                raise
            except BaseException as raised:
                error = raised
            try:
                result = await execution.finish_body(error)
            except Blocked as blocked:
                fail_workflow_task(blocked)
        execution.cancel_deadline()
        runtime.event_writer.flush_events()
        await continuation.record_close()
    if result.status is not Status.COMPLETED or result.is_cancelled:
        raise _build_exit_error(execution, result, error)
    if error := error or continuation.request:
        raise error


def _build_exit_error(
    execution: SagaExecution, result: SagaResult, body_error: BaseException | None
) -> BaseException:
    if result.status.needs_person:
        message = f"the transaction is {result.status}: {result.cause}"
        error: BaseException = Failed(message, execution.build_report())
        error.__cause__ = result.cause.to_exception() if result.cause else None
    elif isinstance(body_error, Exception) and not result.is_cancelled:
        error = body_error
    else:
        assert result.error
        error = result.error
    vars(error)[RESULT_ATTRIBUTE] = result
    return error


@contextmanager
def _intercept_cancellation(runtime: TemporalRuntime, execution: SagaExecution) -> Iterator[None]:
    """Pass a workflow cancellation to the engine, instead of cancelling the current task."""
    task: Any = asyncio.current_task()
    cancel_task, was_intercepted = task.cancel, False

    def intercept_cancel(msg: object = None) -> bool:
        nonlocal was_intercepted
        if was_intercepted or runtime.is_evicting() or not runtime.is_cancel_requested():
            return bool(cancel_task(msg))
        was_intercepted = True
        execution.cancel_saga()
        return True

    task.cancel = intercept_cancel
    try:
        yield
    finally:
        del task.cancel
    # A cancellation that arrived after the pivot still applies to the rest of the workflow.
    if was_intercepted and execution.closed.result().cause is None:
        cancel_task()
