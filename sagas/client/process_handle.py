"""The handle of a saga that runs in this process."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from sagas.client.handle import MAX_REASON_LENGTH, Handle, get_operator
from sagas.client.process_messages import fetch_update_reply, wait_for_event_value
from sagas.client.repair_targets import RepairRequest, list_repair_targets, select_targets
from sagas.client.saga_errors import (
    build_closed_error,
    build_final_saga_error,
    build_saga_error,
    check_can_compensate,
    check_has_result,
)
from sagas.definitions.errors import Refused, RolledBack, UsageError
from sagas.definitions.report import (
    ExitAction,
    Repair,
    Report,
    StepState,
    has_passed_own_pivot,
    is_completed_by_cancellation,
)
from sagas.definitions.resource import active_resources, open_resources
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.serialization import Json
from sagas.definitions.signal_discovery import get_signal_error
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.engine.active_calls import CallRepair
from sagas.engine.execution import SagaExecution
from sagas.engine.report_builder import build_report
from sagas.engine.saved_stack import get_final_saga_error
from sagas.engine.state import derive_status
from sagas.engine.update_messages import UpdateReply, UpdateRequest
from sagas.runtimes.process.children import require_saga_code
from sagas.runtimes.process.loop import SagaLoop
from sagas.runtimes.process.runtime import ProcessRuntime


async def run_in_process[R](saga: SagaDefinition[..., R], args: Sequence[Json]) -> R:
    """Run `saga`. Any number of cancellations propagate only after the saga has handled them."""
    require_saga_code(saga)
    loop = SagaLoop(is_virtual=False)
    async with open_resources(saga.resources, active_resources.get()) as resources:
        handle = ProcessHandle(saga, ProcessRuntime(loop, saga, None, args, resources))
        try:
            cancellation: asyncio.CancelledError | None = None
            while not handle.is_quiescent():
                try:
                    await loop.run_until(handle.is_quiescent)
                except asyncio.CancelledError as error:
                    cancellation = error
                    handle.runtime.cancel_saga()
            if cancellation is None:
                return handle.get_result()
            # `Stuck` and `Failed` propagate, so that they are not mistaken for a clean rollback.
            if not is_completed_by_cancellation(await handle.report()):
                with suppress(RolledBack):
                    handle.get_result()
            raise cancellation
        finally:
            handle.runtime.values.release_values()
            try:
                await loop.evict_sagas()
            finally:
                for runtime in loop.workflows.values():
                    await runtime.locks.discard_locks()


class ProcessHandle[R](Handle[R]):
    _acknowledgement: Repair | None = None

    def __init__(self, saga: SagaDefinition[..., R], runtime: ProcessRuntime) -> None:
        self.id = runtime.saga_id
        self.runtime = runtime
        self._saga = saga

    async def report(self, *, include_values: bool = False) -> Report:
        await self.runtime.loop.run_until(lambda: True)
        report = self._build_report()
        if include_values:
            self.runtime.values.add_to_report(report)
        return report

    async def cancel(self, *, reason: str = "", force: bool = False) -> bool:
        if force:
            raise Refused(f"force=True needs a history; saga {self.id!r} runs in this process")

        def is_pivot_decided() -> bool:
            execution = self.runtime.execution
            return not (execution and execution.is_pivot_step_in_flight()) or self.is_halted()

        self.runtime.cancel_saga()
        await self.runtime.loop.run_until(is_pivot_decided, math.inf)
        report = self._build_report()
        if report.undecided:
            raise self._build_error(report)
        if has_passed_own_pivot(report) or report.status is Status.COMPLETED:
            return is_completed_by_cancellation(report)
        return True

    async def recover(self, *, reason: str = "", wait: bool = True) -> Report:
        raise Refused(f"recover requires status INTERRUPTED; saga {self.id!r} runs in this process")

    async def resume(self, *, reason: str = "") -> Report:
        raise Refused(
            f"resume requires a Temporal history; saga {self.id!r} runs in this process, "
            "where retry continues a STUCK saga"
        )

    async def acknowledge(self, *, reason: str = "") -> None:
        report = await self.report()
        if report.status.is_open or not report.status.needs_person:
            raise Refused(
                "acknowledge requires status FAILED or COMPENSATION_FAILED; "
                f"saga {self.id!r} is {report.status}"
            )
        self._acknowledgement = self._acknowledgement or Repair(
            action=ExitAction.ACKNOWLEDGE,
            call=None,
            name=report.saga,
            by=get_operator(),
            reason=reason[:MAX_REASON_LENGTH],
            at=report.closed_at or datetime.now(UTC),
        )
        await self._current.locks.discard_locks()

    async def compensate(self, *, reason: str = "", wait: bool = True) -> Report:
        runtime, report = self.runtime, await self.report()
        if self._current is runtime and report.status not in ROLLED_BACK:
            parent = runtime.parent
            check_can_compensate(
                report, parent.saga_id if parent and not parent.task.done() else None
            )
            if runtime.final_entries is None:
                raise build_final_saga_error(self.id, get_final_saga_error(self._saga.name))
            stack = await runtime.children.save_stack(runtime.final_entries, is_page=False)
            stack.locks = runtime.execution.locks.save_locks() if runtime.execution else None
            runtime.start_recovery(stack, None)
        if wait:
            with suppress(RolledBack):
                await self._wait_for_result(wait_for_repair=False)
        return await self.report()

    @property
    def _current(self) -> ProcessRuntime:
        """The recovery that compensates the completed saga, or else the saga."""
        runtime = self.runtime
        current: ProcessRuntime = runtime.loop.workflows.get(
            get_recovery_id(self.id, runtime.seed), runtime
        )
        return current

    def get_result(self) -> R:
        """Return the value of a halted saga, or raise its `SagaError`."""
        task = self._current.task
        if task.cancelled():
            raise UsageError(
                f"saga {self.id!r} was dropped, still open, when its harness closed; "
                "await its result before closing the harness"
            )
        if task.done() and not task.exception():
            state = task.result()
            if state.status is Status.COMPLETED and state.result and self._current is self.runtime:
                if state.cause:
                    check_has_result(self._build_report())
                value: R = self._saga.signature.result_type.deserialize(state.result.encode())
                return value
        raise self._build_error(self._build_report())

    def is_halted(self) -> bool:
        """Return whether the saga has closed, is blocked, or is waiting for an operator."""
        current = self._current
        execution = current.execution
        return current.task.done() or bool(execution and execution.is_waiting_for_operator())

    def is_quiescent(self) -> bool:
        """Return whether the saga is halted and has no step or compensation in flight."""
        if self.runtime.task.done():
            return not self.runtime.loop.running_attempt_count
        return self.is_halted() and _is_workflow_quiescent(self.runtime)

    async def _wait_for_result(self, wait_for_repair: bool) -> R:
        task, loop = self._current.task, self.runtime.loop
        if wait_for_repair:
            await loop.run_until(lambda: task.done() and not self._get_blocking_error(), math.inf)
        await loop.run_until(self.is_halted, math.inf)
        return self.get_result()

    async def _wait_for_event(self, name: str) -> Json | None:
        data = await wait_for_event_value(self.runtime, name, self.is_halted)
        if data is None:
            self.get_result()
        return data

    async def _send_update(self, request: UpdateRequest) -> UpdateReply:
        reply = await fetch_update_reply(self.runtime, request, self.is_quiescent)
        if reply.is_final:
            return reply
        report = self._build_report()
        if report.status.is_open and report.status.needs_person:
            raise self._build_error(report)
        raise build_closed_error(report, request.name)

    async def _wait_for_start(self, timeout: float) -> None:
        """A handle exists only for a saga that has been started."""

    async def _send_signal(self, name: str, data: Json, *, is_typed: bool) -> None:
        if self.runtime.task.done():
            raise Refused(f"saga {self.id!r} has closed, so signal {name} was not delivered")
        awaited = self.runtime.awaited_signals
        if message := get_signal_error(
            self._saga, awaited, name, data, accepts_dynamic_name=is_typed
        ):
            raise Refused(message)
        self.runtime.send_signal(name, data)

    async def _send_repair(self, request: RepairRequest) -> None:
        loop, report = self.runtime.loop, await self.report()
        execution = self._current.execution
        assert execution
        targets = list_repair_targets(report, execution.events, execution.list_retrying_calls())
        for target in select_targets(report, targets, request):
            message = target.build_message(request.repair)
            if target.incident.child:
                execution = loop.workflows[target.incident.child].execution
            if isinstance(message, CallRepair):
                await self._repair_call(execution, message)
            else:
                await loop.call_from_host(partial(execution.validate_repair, message))
                await loop.call_from_host(partial(execution.apply_repair, message))

    async def _repair_call(self, execution: SagaExecution, request: CallRepair) -> None:
        loop, task = self.runtime.loop, self._current.task
        refusals: list[asyncio.Future[str | None]] = []

        def apply_repair() -> None:
            execution.validate_call_repair(request)
            refusals.append(execution.apply_call_repair(request))

        await loop.call_from_host(apply_repair)
        await loop.run_until(lambda: refusals[0].done() or task.done(), math.inf)
        if message := refusals[0].result() if refusals[0].done() else "the saga is BLOCKED":
            raise Refused(message)

    def _get_blocking_error(self) -> BaseException | None:
        task = self._current.task
        return task.exception() if task.done() and not task.cancelled() else None

    def _build_report(self) -> Report:
        execution, error = self.runtime.execution, self._get_blocking_error()
        report = execution.build_report() if execution else Report(id=self.id, saga=self._saga.name)
        if execution and (recovery := self._current.execution) and recovery is not execution:
            report = build_report(self.id, self._saga.name, [*execution.events, *recovery.events])
        report.status = derive_status(report.status, is_task_failing=error is not None)
        report.cause = report.cause if error is None else str(error)
        report.repairs += filter(None, [self._acknowledgement])
        self.runtime.locks.update_report(report)
        return report

    def _build_error(self, report: Report) -> Exception:
        execution = self._current.execution
        assert execution
        if error := self._get_blocking_error():
            return build_saga_error(report, error.__cause__ or error)
        # The original exception has a traceback, so it is preferred to a deserialized one.
        error = execution.closed.result().error if execution.closed.done() else None
        failure = execution.state.failure
        return build_saga_error(report, error or (failure.to_exception() if failure else None))


def _is_workflow_quiescent(runtime: ProcessRuntime) -> bool:
    """Return whether `runtime` has closed, or waits only for operators and its children."""
    execution = runtime.execution
    if execution is None or runtime.task.done():
        return runtime.task.done()
    children = runtime.open_children
    is_waiting = execution.is_waiting_for_operator() or execution.locks.is_waiting
    if not (is_waiting and all(map(_is_workflow_quiescent, children))):
        return False
    in_flight = (StepState.RUNNING, StepState.UNDOING)
    return sum(step.state in in_flight for step in execution.build_report().steps) <= len(children)
