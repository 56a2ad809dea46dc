"""The invariants that `explore` checks after every schedule, in addition to the test's `check`."""

import asyncio

from sagas.definitions.errors import Rejected, UsageError
from sagas.definitions.report import LockReport, Phase, Report, StepState, describe_lock_wait
from sagas.definitions.status import Status
from sagas.runtimes.process.runtime import ProcessRuntime
from sagas.testing.calls import Call
from sagas.testing.descendants import find_last_attempt, format_prefix, get_root
from sagas.testing.fault_injection import FaultInjectionRun

# These exceptions cause a clean rollback, so no assertion on the external state would detect them.
_PROGRAMMING_ERROR_NAMES = [cls.__name__ for cls in (UsageError, NameError, UnboundLocalError)]


def find_violation(run: FaultInjectionRun, report: Report) -> BaseException | None:
    """Return an exception for the first invariant that a saga or a descendant violates, or `None`.

    `report` is the saga's final report. The invariants do not depend on the external state.
    """
    if report.status is Status.BLOCKED:
        return AssertionError(f"the saga is BLOCKED by a bug in its body: {report.cause}")
    if locks := report.awaited_locks:
        return _build_lock_violation(locks[0])
    # A descendant comes first, because its error is the cause of its parent's.
    for runtime in reversed(run.runtimes):
        if get_root(runtime).saga_id != report.id or runtime.execution is None:
            continue
        violation = _check_workflow(run, runtime, runtime.execution.build_report(), report)
        if isinstance(violation, AssertionError):
            violation.args = (f"{format_prefix(runtime)}{violation}",)
        if violation:
            return violation
    return None


def _check_workflow(
    run: FaultInjectionRun, runtime: ProcessRuntime, report: Report, root_report: Report
) -> BaseException | None:
    if report.status.is_open and not (
        report.status.needs_person or root_report.status.needs_person
    ):
        if locks := report.awaited_locks:
            return _build_lock_violation(locks[0])
        awaited = " or ".join(f"the signal {name}" for name in report.waiting_for) or "an event"
        return AssertionError(
            f"the saga waits indefinitely for {awaited}; send the signal in the scenario (it is "
            "buffered until the saga waits for it), or add a timeout to the wait"
        )
    for call in run.calls:
        if isinstance(call.error, UsageError):
            return call.error
    cause_type = (report.cause or "").partition(":")[0]
    if cause_type in _PROGRAMMING_ERROR_NAMES:
        return AssertionError(
            f"a programming error in the saga body caused a rollback: {report.cause}"
        )
    if cause_type == "_NotInWorkflowEventLoopError":
        return AssertionError(
            "the saga body uses temporalio.workflow, which needs a server; use sagas.now(), "
            "uuid4() and asyncio.sleep, or test it with the temporal_harness fixture"
        )
    return _find_unexpected_failure(run, runtime, report) if report.status.needs_person else None


def _build_lock_violation(lock: LockReport) -> AssertionError:
    return AssertionError(
        f"the saga waits indefinitely for {describe_lock_wait(lock)}; let the holder "
        "finish in the scenario, or pass a timeout to acquire_lock"
    )


def _find_unexpected_failure(
    run: FaultInjectionRun, runtime: ProcessRuntime, report: Report
) -> AssertionError | None:
    """Find a compensation, or a step at or after the pivot, that failed with no injected fault."""
    for step in report.steps:
        if step.state is StepState.UNDO_FAILED:
            name, error_text, phase = step.undo, step.undo_error, Phase.COMPENSATION
        elif step.state is StepState.IN_DOUBT and (step.decides or step.past_pivot):
            name, error_text, phase = step.name, step.error, Phase.STEP
        else:
            continue
        last_attempt = find_last_attempt(run.calls, runtime, step.call, phase)
        if last_attempt is None and (step.child or _has_failed_recovery(run, runtime)):
            continue  # The failure is a descendant's, which is checked by itself.
        if last_attempt is None or not _is_expected_failure(last_attempt, phase):
            violation = AssertionError(
                f"the saga is {report.status}, because {name} failed with no fault injected into "
                f"it: {error_text}"
            )
            violation.__cause__ = last_attempt.error if last_attempt else None
            return violation
    return None


def _has_failed_recovery(run: FaultInjectionRun, runtime: ProcessRuntime) -> bool:
    return any(
        other.parent is runtime and other.execution and other.execution.state.abandonment
        for other in run.runtimes
        if other.request is None
    )


def _is_expected_failure(call: Call, phase: Phase) -> bool:
    """Return whether the error of `call` is injected, a step's rejection or a cancellation."""
    is_step_rejection = phase is Phase.STEP and isinstance(call.error, Rejected)
    return call.injected or is_step_rejection or isinstance(call.error, asyncio.CancelledError)
