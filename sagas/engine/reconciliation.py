"""Accounts for side effects that this history does not record.

A lost workflow task, or a run before a reset, may have executed steps under this saga's idempotency
keys. Repeating the same calls is safe. If the saga takes a different path, it opens an incident
instead of reporting a status that may be false.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from sagas.definitions.report import Phase, RepairAction
from sagas.definitions.status import Status
from sagas.definitions.step import Step
from sagas.engine.cancellation import reschedule_cancellation, wait_deferring_cancellation
from sagas.engine.divergence import find_changed_parameters
from sagas.engine.failures import serialize_exception
from sagas.engine.incidents import IncidentManager
from sagas.engine.keys import derive_compensation_key, derive_key
from sagas.engine.lifecycle import Lifecycle, SagaResult
from sagas.engine.runtime import DurableRuntime, Findings, Runtime
from sagas.engine.scope import Scope, StepRecord
from sagas.engine.task_tracker import TaskTracker

LOST_TASK_REASON = (
    "a workflow task was lost while running local steps, so some may have run without a record"
)
LOST_TASK_SUFFIX = "; a workflow task was also lost, so later local steps may have run"
_INTERRUPTED_MESSAGE = "the workflow was terminated or timed out"
_COMPENSATED_REASON = "the saga was reset, and an earlier run had already compensated some steps"
_PIVOTED_REASON = "the saga was reset, and an earlier run may have passed the pivot"
_UNCOMPENSATED_REASON = (
    "the saga was reset, and an earlier run made step calls that this one has not"
)


@dataclass(eq=False)
class Reconciler:
    """Without a `DurableRuntime` there is never anything to reconcile."""

    _runtime: Runtime
    _durable_runtime: DurableRuntime | None
    _root: Scope
    _tasks: TaskTracker
    _lifecycle: Lifecycle
    _incidents: IncidentManager
    _reacquire_locks: Callable[[], Awaitable[None]]
    _findings: Findings = field(default_factory=Findings)
    _replaced_keys: set[str] = field(default_factory=set)
    _incident_tasks: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    _reconcile_task: asyncio.Task[None] | None = None
    _fetch_count: int = 0
    has_lost_steps: asyncio.Future[bool] | None = None
    """After a deferred interrupt: whether a lost task may have run steps that are not repeated."""
    on_repair: Callable[[], None] = lambda: None

    @property
    def is_fetching(self) -> bool:
        """Whether a check of the history, or the incident that it opened, is in progress."""
        task = self._reconcile_task
        return self._fetch_count > 0 or (task is not None and not task.done())

    @property
    def is_rollback_requested(self) -> bool:
        """Whether this run was resumed only to learn what its rollback must compensate."""
        return self._findings.should_roll_back

    @property
    def resumed_at(self) -> float:
        """When `resume` created this run, according to the last reconciliation, or else 0."""
        return self._findings.resumed_at

    def has_calls_to_repeat(self) -> bool:
        """Return whether this resumed run has yet to reach a side effect of the earlier run."""
        findings = self._findings
        lacks_pivot = findings.may_have_pivoted and not self._lifecycle.pivot_task
        return bool(findings.resumed_at) and (
            lacks_pivot or self._has_unmatched_calls(self._root.records)
        )

    def needs_reconciliation(self) -> bool:
        if self._durable_runtime is None:
            return False
        is_in_progress = self._reconcile_task is not None and not self._reconcile_task.done()
        return self._durable_runtime.needs_reconciliation() or is_in_progress

    async def reconcile_history(self) -> None:
        """Act on the findings after a reset, or after a message that a lost task did not see."""
        while self.needs_reconciliation():
            if self._reconcile_task is None or self._reconcile_task.done():
                self._reconcile_task = self._tasks.create_task(self._apply_findings())
            if await wait_deferring_cancellation(self._runtime, self._reconcile_task):
                raise asyncio.CancelledError

    def may_be_resumed(self) -> bool:
        """Return whether this run was just reset, possibly by `resume`, and is not reconciled."""
        runtime = self._durable_runtime
        return runtime is not None and self.needs_reconciliation() and runtime.may_be_resumed()

    async def restore_clock(self) -> None:
        """Call before the saga body continues, so that `now()` has the earlier run's value."""
        if not (self._durable_runtime and self.may_be_resumed()):
            return
        # This shares the task of a reconciliation, which also restores the clock, because
        # concurrent local activities may replay out of order.
        if self._reconcile_task is None or self._reconcile_task.done():
            self._reconcile_task = self._tasks.create_task(self._durable_runtime.restore_clock())
        if await wait_deferring_cancellation(self._runtime, self._reconcile_task):
            reschedule_cancellation()  # The caller has a value to deliver first.

    async def has_lost_task(self, *, follows_regular_failure: bool = False) -> bool:
        """Return whether a lost workflow task may have run local calls that are not recorded.

        `follows_regular_failure` is true if a step has just failed as a regular activity.
        """
        findings = await self._fetch_findings(follows_regular_failure=follows_regular_failure)
        return findings.has_lost_task or findings.has_lost_rollback_task

    def record_divergence(self) -> None:
        if self._durable_runtime:
            self._durable_runtime.record_divergence()

    async def check_before_step(
        self, record: StepRecord, step: Step[..., Any], *, is_committed: bool
    ) -> None:
        """Replace the keys of `record` if an earlier run sent them with other arguments."""
        runtime = self._durable_runtime
        while runtime and (earlier := runtime.get_earlier_call(record.key)):
            has_effect = earlier.has_effect and not step.settings.read_only
            other_args = await runtime.fetch_other_arguments(record.key, record.args)
            # An empty list means that the earlier arguments could not be read.
            if other_args is None or (
                other_args
                and not any(find_changed_parameters(step.signature, other_args, record.args))
            ):
                # As in a retry, a rejection does not disprove the effect of the earlier attempt.
                record.is_outcome_unknown = has_effect
                record.was_interrupted = earlier.may_be_running
                return
            if has_effect:
                await self.wait_for_operator(
                    f"the saga was reset, and an earlier run called step {record.name} with other "
                    f"arguments, under idempotency key {record.key}",
                    is_committed=is_committed or self._findings.may_have_pivoted,
                )
            self._replaced_keys.add(record.key)
            record.key = derive_key(record.key, "other arguments")
            record.compensation_key = derive_compensation_key(record.key)

    async def check_before_compensation(self) -> None:
        await self.reconcile_history()
        # If this run has repeated every call of the others, their pivots were in its transactions.
        is_repeated = self._lifecycle.has_final_effects() and not self._has_unmatched_calls(
            self._root.records
        )
        if self._findings.may_have_pivoted and not is_repeated:
            await self.wait_for_operator(_PIVOTED_REASON, is_committed=True)

    async def check_before_rollback(self, *, is_external_cause: bool) -> None:
        """`is_external_cause` is true for a cancellation or a deadline."""
        if self.has_lost_steps:
            has_lost_steps = await asyncio.shield(self.has_lost_steps)
        else:
            has_lost_steps = is_external_cause and (await self._fetch_findings()).has_lost_task
        if has_lost_steps:
            await self.wait_for_operator(LOST_TASK_REASON)
        await self.check_before_compensation()
        await self._check_earlier_effects(self._root.records)

    async def check_after_rollback(self) -> None:
        """Check again, because the saga may have been reset during its rollback."""
        if self.needs_reconciliation() and self._runtime.uses_rule("reconcile-after-rollback"):
            await self.reconcile_history()
        if self._findings.earlier_calls is not None:
            await self.check_before_close()

    async def check_before_close(self) -> None:
        records = self._root.records
        if self._findings.earlier_calls is not None:
            # A call that was rejected or never scheduled leaves the earlier run's effect in place.
            records = [
                record
                for record in records
                if record.result
                or record.compensation_task
                or (record.attempts and record.is_outcome_unknown)
            ]
        await self._check_earlier_effects(records)

    async def check_earlier_compensations(self) -> None:
        """Call before the pivot and the completion, when a resumed run has repeated them all."""
        if self._findings.resumed_at:
            await self._check_compensated_keys()

    async def check_read_error(self, read_error: str) -> None:
        if read_error:
            await self.wait_for_operator(
                f"the saga may have side effects that cannot be read ({read_error})",
                is_committed=self._lifecycle.is_pivoted,
            )

    async def wait_for_operator(self, reason: str, *, is_committed: bool = False) -> None:
        """Wait for the repair of the incident for `reason`. Only the first caller opens it."""
        if reason not in self._incident_tasks:
            task = self._tasks.create_task(self._open_incident(reason, is_committed))
            self._incident_tasks[reason] = task
        await wait_deferring_cancellation(self._runtime, self._incident_tasks[reason])

    def mark_reconciled(self) -> None:
        if self._durable_runtime:
            self.on_repair()
            self._durable_runtime.mark_reconciled()

    async def _fetch_findings(self, *, follows_regular_failure: bool = False) -> Findings:
        if self._durable_runtime is None:
            return self._findings
        await self.reconcile_history()
        self._fetch_count += 1
        try:
            return await self._durable_runtime.fetch_findings(
                follows_regular_failure=follows_regular_failure
            )
        finally:
            self._fetch_count -= 1

    def _has_unmatched_calls(self, records: list[StepRecord]) -> bool:
        keys = self._findings.uncompensated_keys
        return bool(keys and set(keys) - self._replaced_keys - {record.key for record in records})

    async def _check_earlier_effects(self, records: list[StepRecord]) -> None:
        if self._has_unmatched_calls(records):
            is_committed = self._lifecycle.is_pivoted
            await self.wait_for_operator(_UNCOMPENSATED_REASON, is_committed=is_committed)

    async def _open_incident(self, reason: str, is_committed: bool) -> None:
        await self._incidents.open_incident(
            None,
            Phase.AUXILIARY,
            f"{reason}; correct the side effects manually, then resolve to continue the saga",
            None,
            [RepairAction.RESOLVE, RepairAction.ABANDON],
            is_committed=is_committed,
        )
        self.mark_reconciled()

    async def _apply_findings(self) -> None:
        assert self._durable_runtime
        lifecycle = self._lifecycle
        self._findings = findings = await self._durable_runtime.fetch_findings()
        await self._reacquire_locks()
        if findings.should_roll_back:
            error = InterruptedError(_INTERRUPTED_MESSAGE)
            lifecycle.interrupt_saga(
                SagaResult(Status.COMPENSATED, serialize_exception(error), error)
            )
        if findings.has_lost_task:
            await self.wait_for_operator(LOST_TASK_REASON, is_committed=lifecycle.is_pivoted)
        await self.check_read_error(findings.read_error)
        if not findings.resumed_at:
            await self._check_compensated_keys()
            return
        # A step in flight at the reset point is dispatched again without `check_before_step`.
        effect_keys = set(findings.uncompensated_keys)
        for record in self._root.records:
            earlier = self._durable_runtime.get_earlier_call(record.key)
            if earlier and earlier.may_be_running and record.key in effect_keys:
                record.was_interrupted = True
                record.is_outcome_unknown |= not record.finish_order

    async def _check_compensated_keys(self) -> None:
        lifecycle = self._lifecycle
        own_keys = {record.key for record in self._root.records if record.compensation_task}
        if set(self._findings.compensated_keys) - own_keys:
            if lifecycle.is_pivoted or lifecycle.pivot_task:
                await self.wait_for_operator(_COMPENSATED_REASON, is_committed=True)
            else:
                lifecycle.roll_back_after(RuntimeError(_COMPENSATED_REASON))
