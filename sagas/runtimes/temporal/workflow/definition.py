"""Generates the workflow class of a saga."""

from collections.abc import Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from temporalio import workflow
from temporalio.common import RawValue

from sagas.definitions.saga import SagaDefinition
from sagas.definitions.serialization import Json
from sagas.definitions.signal_discovery import get_declared_signals
from sagas.definitions.status import Status
from sagas.engine.failures import Blocked
from sagas.engine.saga_run import SagaRun
from sagas.runtimes.temporal.history.composition import (
    read_continued_input,
    write_child_result,
    write_continued_input,
)
from sagas.runtimes.temporal.history.names import CANCELLED_METADATA_KEY, FIRST_RUN_METADATA_KEY
from sagas.runtimes.temporal.history.payloads import declare_raw_parameters, extract_json, wrap_json
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE
from sagas.runtimes.temporal.local_detection import may_use_local_steps
from sagas.runtimes.temporal.workflow.closing import build_closing_error, fail_workflow_task
from sagas.runtimes.temporal.workflow.continuation import Continuation
from sagas.runtimes.temporal.workflow.handlers import Handlers
from sagas.runtimes.temporal.workflow.overrides import apply_overrides, get_scheduled_start_time
from sagas.runtimes.temporal.workflow.runtime import TemporalRuntime
from sagas.runtimes.temporal.workflow.sandbox.run_sandbox import snapshot_globals
from sagas.runtimes.temporal.workflow.updates import record_first_task

_class_numbers = count(1)
_workflow_classes: WeakKeyDictionary[SagaDefinition[..., Any], type] = WeakKeyDictionary()


def get_workflow_class(saga: SagaDefinition[..., Any]) -> type:
    if saga not in _workflow_classes:
        _workflow_classes[saga] = _create_workflow_class(saga)
    return _workflow_classes[saga]


def _create_workflow_class(saga: SagaDefinition[..., Any]) -> type:
    is_local_by_default = may_use_local_steps(saga)
    get_declared_signals(saga)
    snapshot_globals(saga)

    async def run(self: object, *values: object) -> RawValue:
        variant, is_first_run = apply_overrides(saga), _is_first_run()
        is_local = is_local_by_default if variant is saga else may_use_local_steps(variant)
        runtime = TemporalRuntime(saga.name, may_use_local_steps=is_local)
        result = wrap_json(await _execute_saga(runtime, variant, list(map(extract_json, values))))
        if runtime.execution and runtime.execution.is_rolling_back:
            result.payload.metadata[CANCELLED_METADATA_KEY] = b"1"
        elif is_first_run and not runtime.children.parent_call:
            # `result()` then needs no request about earlier runs.
            result.payload.metadata[FIRST_RUN_METADATA_KEY] = b"1"
        return result

    # The sandbox looks up a workflow class by module and name, so it must be a module global.
    class_name = f"Saga{next(_class_numbers)}"
    run.__qualname__ = f"{class_name}.run"
    # Without a parameter, the SDK would drop the state that follows a continued run's arguments.
    declare_raw_parameters(run, max(len(saga.signature.parameters), 1), is_method=True)
    cls = globals()[class_name] = type(class_name, (Handlers,), {"run": workflow.run(run)})
    return workflow.defn(name=saga.name)(cls)


def _is_first_run() -> bool:
    """The workflow's view of `RunHistory.is_first_run`. Call it before any upsert."""
    info = workflow.info()
    return (
        info.typed_search_attributes.get(SAGA_ATTRIBUTE) is not None
        and info.run_id == info.original_execution_run_id
        and not info.continued_run_id
    )


async def _execute_saga(
    runtime: TemporalRuntime, saga: SagaDefinition[..., Any], values: Sequence[Json]
) -> Json:
    is_first_run = _is_first_run()
    info, execution = workflow.info(), runtime.create_execution(saga.settings)
    record_first_task(saga)
    continuation = Continuation(runtime, execution)
    args, state = read_continued_input(values, info.continued_run_id)
    requested_at, parent_call = get_scheduled_start_time(saga), runtime.children.parent_call
    run = SagaRun(runtime, execution, saga, args, requested_at, state, parent_call)
    if state:
        runtime.observer.begin_continued_run(state.requested_at, is_pivoted=state.is_pivoted)

    async def run_body() -> None:
        await continuation.load_signals()
        try:
            await run.call_body()
            await runtime.task_budget.reserve_closing_command([run.result])
        except (workflow.ContinueAsNewError, BaseExceptionGroup) as error:
            if not continuation.accept_request(error):
                raise
            execution.closer.save_state = None

    try:
        result = await run.execute(run_body)
    except Blocked as error:
        fail_workflow_task(error)
    await continuation.record_close()
    if result.status is not Status.COMPLETED:
        raise build_closing_error(result, execution.events if is_first_run else None) from None
    if continuation.request and not result.is_cancelled:
        raise continuation.request
    if run.next_run:
        workflow.continue_as_new(args=list(map(wrap_json, write_continued_input(*run.next_run))))
    return write_child_result(run.result, run.saved_stack)
