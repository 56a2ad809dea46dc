"""The `DurableRuntime` of one workflow: what its history says about resets and lost tasks."""

from collections.abc import Awaitable, Callable, Container
from dataclasses import replace

from pydantic_core import from_json, to_json
from temporalio import workflow

from sagas.definitions.serialization import Json
from sagas.engine.execution import SagaExecution
from sagas.engine.runtime import EarlierCall, Findings
from sagas.engine.saga_run import hash_arguments
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.schema import FINDINGS
from sagas.runtimes.temporal.worker_context import get_worker_context, record_flag
from sagas.runtimes.temporal.workflow.children import TemporalChildren
from sagas.runtimes.temporal.workflow.local_activity_tracker import (
    LocalActivityTracker,
    get_workflow_task_id,
)
from sagas.runtimes.temporal.workflow.repeatable_values import RepeatableValues
from sagas.runtimes.temporal.workflow.replay_verifier import ReplayVerifier


class TemporalDurableRuntime:
    """Shared by the sagas or transactions of the current workflow."""

    def __init__(
        self,
        local_tracker: LocalActivityTracker,
        verifier: ReplayVerifier,
        values: RepeatableValues,
        children: TemporalChildren,
        awaited_signals: Container[str],
        execute_internal_activity: Callable[..., Awaitable[Json]],
        uses_rule: Callable[[str], bool],
        *,
        may_use_local_steps: bool,
    ) -> None:
        self._info = info = workflow.info()
        self._seed = info.original_execution_run_id
        self._local_tracker, self._verifier, self._values = local_tracker, verifier, values
        self._children, self._awaited_signals = children, awaited_signals
        self._execute_internal_activity = execute_internal_activity
        self._may_use_local_steps = may_use_local_steps
        self._uses_rule = uses_rule
        self._repetition_checkpoint: int | None = None
        self._execution: SagaExecution | None = None
        self.findings = Findings()
        self._message_task_id = 0
        # The seed callback misses a reset to before this point. `run_id` shows one, but it also
        # differs when earlier events are replayed, so the comparison is recorded.
        self._was_reset = record_flag(info.run_id != self._seed, names.RESET_PATCH)
        self._reset_task_id = self._execution_count = 0
        self._may_precede_reset = self._has_live_message = False
        workflow.register_random_seed_callback(self._record_reset)

    def attach_execution(self, execution: SagaExecution) -> None:
        self._execution = execution
        self._execution_count += 1
        self._was_reset |= self.findings.has_later_transaction
        assert execution.repetition
        self._local_tracker.on_checkpoint = execution.repetition.record_checkpoint
        self._local_tracker.should_hold_checkpoint = lambda: (
            bool(self._local_tracker.running_count or execution.list_retrying_calls())
            and self._uses_rule("local-divergence")
        )
        if self._was_reset:
            self._check_for_rollback_request()

    def record_message(self, name: str) -> None:
        """Note that the signal or update `name` arrived in the current workflow task."""
        if name in (names.VERIFY_SIGNAL, names.RETRY_TASK_SIGNAL, names.DELAY_SIGNAL):
            return
        self._message_task_id = task_id = get_workflow_task_id()
        # The SDK resumes the saga body for a task's signals before it reports the task's reset.
        is_first_message = not (self._has_live_message or workflow.unsafe.is_replaying())
        self._has_live_message |= is_first_message
        self._may_precede_reset |= record_flag(
            is_first_message and self._info.run_id != self._seed,
            names.CATCH_UP_PATCH.format(task_id),
        )
        if name not in self._awaited_signals and not name.startswith(names.RESERVED_PREFIX):
            self._local_tracker.record_message()

    def get_history_size(self) -> tuple[int, int]:
        return self._info.get_current_history_length(), self._info.get_current_history_size()

    def is_new_run_suggested(self) -> bool:
        if is_suggested := self._info.is_continue_as_new_suggested():
            # A lost attempt of this task had a shorter history, and may have run further steps.
            self._local_tracker.record_message()
        return is_suggested

    async def verify_replay(self, *, is_rolling_back: bool) -> None:
        await self._verifier.verify_replay(is_rolling_back=is_rolling_back)

    async def apply_pending_cancellation(self) -> None:
        # The SDK resumes the saga body for a task's signals before it applies its cancellation.
        if self._message_task_id == get_workflow_task_id():
            self._message_task_id = 0
            await self._execute_internal_activity(names.NO_OP_ACTIVITY)

    def needs_reconciliation(self) -> bool:
        has_message = self._local_tracker.has_unchecked_message
        return self._was_reset or self._may_precede_reset or has_message

    def may_be_resumed(self) -> bool:
        task_id = get_workflow_task_id()
        is_after_reset = (
            self._was_reset or self._may_precede_reset or self._reset_task_id == task_id
        )
        return is_after_reset and record_flag(True, names.RESUME_PATCH.format(task_id))

    async def restore_clock(self) -> None:
        args = None, True, False, self._execution_count, None
        data = await self._execute_internal_activity(names.RECONCILE_ACTIVITY, *args)
        self._values.restore_clock_readings(FINDINGS.deserialize(data).clock_readings)

    async def fetch_findings(self, *, follows_regular_failure: bool = False) -> Findings:
        tracker = self._local_tracker
        if self._may_precede_reset:
            await self._execute_internal_activity(names.NO_OP_ACTIVITY)
            self._may_precede_reset = False
            if not self.needs_reconciliation():
                return replace(self.findings, has_lost_task=False)
        has_message = tracker.has_unchecked_message
        was_reset, self._was_reset = self._was_reset, False
        if was_reset:
            self._reset_task_id = get_workflow_task_id()
        checkpoint = tracker.checkpoint_event_id if tracker.should_check_for_lost_task() else None
        self.findings.has_lost_task = self.findings.has_lost_rollback_task = False
        # No local step runs while a call waits for a regular activity or for its backoff.
        is_bounded = follows_regular_failure and not self.findings.resumed_at
        if was_reset or checkpoint is not None:
            findings = FINDINGS.deserialize(
                await self._execute_internal_activity(
                    names.RECONCILE_ACTIVITY,
                    checkpoint,
                    was_reset,
                    self._may_use_local_steps,
                    self._execution_count,
                    tracker.sequence_end_task_id if is_bounded else None,
                )
            )
            if findings.resumed_at and not has_message:
                # As in any retry of a lost task, the same local steps run again in this one.
                findings.has_lost_task = False
            else:
                tracker.disable_for_task()
            if was_reset:
                self.findings = findings
                self._values.restore_clock_readings(findings.clock_readings)
            # A history that cannot be read may contain a lost task.
            is_unknown = bool(findings.read_error) and not was_reset
            self.findings.has_lost_task = findings.has_lost_task or is_unknown
            self.findings.has_lost_rollback_task = findings.has_lost_rollback_task
        return self.findings

    def begin_repetition(self, *, is_required: bool) -> bool:
        tracker = self._local_tracker
        # A replay follows the marker, whatever the current code declares.
        may_be_local = self._may_use_local_steps or workflow.unsafe.is_replaying()
        self._repetition_checkpoint = tracker.checkpoint_event_id
        return is_required or (
            may_be_local and tracker.may_have_lost_task() and self._uses_rule("repeat-lost-task")
        )

    async def fetch_lost_task(self) -> Findings:
        data = await self._execute_internal_activity(
            names.READ_LOST_TASK_ACTIVITY, self._repetition_checkpoint
        )
        return FINDINGS.deserialize(data)

    def record_divergence(self) -> None:
        if self._may_use_local_steps and self._uses_rule("local-divergence"):
            self._local_tracker.record_message()

    def get_task_id(self) -> int:
        return get_workflow_task_id()

    async def wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        await workflow.wait_condition(condition, timeout=timeout)

    def get_earlier_call(self, key: str) -> EarlierCall | None:
        calls = self.findings.earlier_calls
        return calls.get(key) if calls else None

    async def fetch_other_arguments(self, key: str, args: list[Json]) -> list[Json] | None:
        call = self.get_earlier_call(key)
        assert call
        # The order of a set's members, and so the hash, may differ in a replay.
        if not record_flag(call.digest != hash_arguments(args), names.ARGUMENTS_PATCH.format(key)):
            return None
        data = await self._execute_internal_activity(names.READ_ARGUMENTS_ACTIVITY, key)
        self._local_tracker.disable_for_task()
        return [to_json(value) for value in from_json(data)]

    def mark_reconciled(self) -> None:
        self._local_tracker.mark_reconciled()

    def _check_for_rollback_request(self) -> None:
        execution = self._execution
        assert execution
        saga = get_worker_context().sagas.get(self._info.workflow_type)
        is_swept = saga is not None and saga.settings.when_interrupted == "recover"
        patch_id = names.ROLLBACK_REQUEST_PATCH.format(get_workflow_task_id())
        if record_flag(is_swept and self._may_use_local_steps, patch_id):
            execution.closed.get_loop().create_task(execution.resumption.apply_rollback_request())

    def _record_reset(self, _: int) -> None:
        self._was_reset = self._children.was_reset = True
        if self._execution:
            self._execution.closed.get_loop().call_soon(self._check_for_rollback_request)
            self._execution.closed.get_loop().call_soon(self._execution.reconcile_locks)
        if (execution := self._execution) and execution.state.open_incidents:
            # The SDK calls this outside the event loop, where a task cannot be created.
            loop = execution.closed.get_loop()
            loop.call_soon(lambda: loop.create_task(execution.resumption.retry_incidents()))
