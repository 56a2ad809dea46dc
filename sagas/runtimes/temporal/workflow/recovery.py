"""The workflow that compensates a closed saga. Its id is fixed, so Temporal runs it once."""

from dataclasses import replace
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from sagas.definitions.saga import SagaDefinition
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.status import Status
from sagas.engine.failures import Blocked, Failure
from sagas.engine.recorded_options import apply_options
from sagas.engine.settling import MIN_ORPHAN_TIMEOUT
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.payloads import extract_json
from sagas.runtimes.temporal.history.schema import RECOVERY_INPUT, StackPage
from sagas.runtimes.temporal.history.stack_pages import parse_stack_page
from sagas.runtimes.temporal.local_detection import may_use_local_steps
from sagas.runtimes.temporal.worker_context import record_flag
from sagas.runtimes.temporal.workflow.closing import build_closing_error, fail_workflow_task
from sagas.runtimes.temporal.workflow.handlers import Handlers
from sagas.runtimes.temporal.workflow.overrides import load_overrides
from sagas.runtimes.temporal.workflow.runtime import TemporalRuntime
from sagas.runtimes.temporal.workflow.scheduling import start_internal_activity


@workflow.defn(name=names.RECOVERY_WORKFLOW)
class RecoveryWorkflow(Handlers):
    @workflow.run
    async def run(self, recovery_input: RawValue) -> str:
        request = RECOVERY_INPUT.deserialize(extract_json(recovery_input))
        runtime = TemporalRuntime(request.saga_name, request.saga_id, records_lifecycle_events=True)
        saga = runtime.worker.sagas.get(request.saga_name)
        read_page = partial(_read_page, runtime, recovery_input, _get_compensation_name(saga))
        stack = request.saved_stack
        runtime.observer.is_page_recovery = bool(stack and stack.is_page)
        if stack and stack.entries is not None and not request.earlier_run_ids:
            page = StackPage(stack.entries, len(stack.entries), 0, False, Failure(""))
            page.saved_stack, page.overrides = stack, stack.overrides
        else:
            page = await read_page(0)
        if page.refusal:
            runtime.event_writer.set_status(Status.COMPLETED)
            runtime.event_writer.flush_events()
            error_type = names.NOT_COMPENSABLE_ERROR_TYPE
            raise ApplicationError(page.refusal, type=error_type, non_retryable=True)
        if saga and page.overrides:
            saga = load_overrides(saga, page.overrides.encode())
        entries = page.entries
        while len(entries) < page.entry_count:
            await runtime.sleep(0, "record this page")
            entries += (await read_page(len(entries))).entries
        # An attempt in flight is notified of the termination only by its next heartbeat.
        orphan_timeouts = [
            max(entry.orphan_timeout, MIN_ORPHAN_TIMEOUT)
            for entry in entries
            if entry.orphan_timeout is not None
        ]
        stopped_at = page.interrupted_at + max(orphan_timeouts, default=0)
        delay = stopped_at - workflow.time()
        if orphan_timeouts and delay > 0:
            await runtime.sleep(delay, "wait for the attempts in flight to stop")
        if orphan_timeouts and runtime.uses_rule("settle-after-orphans"):
            page.interrupted_at = stopped_at
        may_have_lost_steps = page.has_lost_task and bool(saga and may_use_local_steps(saga))
        settings = replace(saga.settings, deadline=None) if saga else SagaSettings()
        steps = runtime.children.get_steps()
        settings = apply_options(settings, page.options, steps)
        if (name := (page.options or {}).get("dead_letter")) and name not in steps:
            runtime.log_warning(f"dead_letter={name} is not sent; pass that step to the Worker")
        execution = runtime.create_execution(settings)
        if page.has_earlier_effects:
            execution.inherit_effects()
            execution.state.committed_count = page.committed_count
        if page.saved_stack:
            parent = workflow.info().parent
            recovery = execution.restorer.recover_saved_stack(
                replace(page.saved_stack, entries=entries), parent.workflow_id if parent else None
            )
        else:
            recovery = execution.restorer.recover_stack(
                entries,
                interrupted_at=page.interrupted_at,
                has_lost_task=record_flag(may_have_lost_steps, names.LOST_TASK_PATCH),
                read_error=page.read_error,
                cause=page.cause.to_exception(),
                locks=page.locks,
            )
        try:
            result = await recovery
        except Blocked as error:
            fail_workflow_task(error)
        if result.status not in (Status.COMPENSATED, Status.COMPLETED):
            raise build_closing_error(result) from None
        return result.status.value


def _get_compensation_name(saga: SagaDefinition[..., Any] | None) -> str | None:
    """Return the name of `@a_saga.compensation`, `""` without one, or `None` without the saga."""
    if saga is None:
        return None
    compensation = saga.step.compensation_definition
    return compensation.name if compensation else ""


async def _read_page(
    runtime: TemporalRuntime, recovery_input: RawValue, compensation_name: str | None, offset: int
) -> StackPage:
    result = await start_internal_activity(
        names.READ_STACK_ACTIVITY, recovery_input, offset, compensation_name
    )
    runtime.task_budget.count_internal_result(result.payload.data)
    return parse_stack_page(result.payload)
