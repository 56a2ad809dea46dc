"""Breadth-first search over fault schedules, with one run of a scenario for each schedule."""

import asyncio
import inspect
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sagas.client.handle import Handle
from sagas.client.process_handle import ProcessHandle
from sagas.definitions.errors import InvalidValue, Refused, SagaError, StepError, UsageError
from sagas.definitions.report import Report
from sagas.definitions.status import Status
from sagas.definitions.step import Compensation
from sagas.testing.fault_injection import FaultInjectionRun, InjectionPoint
from sagas.testing.harness import Harness
from sagas.testing.invariants import find_violation
from sagas.testing.rejections import RejectionFinder, RejectionsByStep
from sagas.testing.timeline import format_timeline

type Scenario = Callable[[Harness], Awaitable[Handle[Any]]]
type Check = Callable[[Report], object]
type Schedule = tuple[str, ...]
"""The labels of the faults to inject in one run, such as `"timeout at reserve"`."""

# The number of faults beyond `depth` that a schedule may use to reach a new branch. Without this
# limit, a retry loop in the saga body could make the search infinite.
_MAX_EXTRA_FAULTS = 4


class _InvalidScenario(UsageError):
    """An error in the scenario function, which is not reported as a failure of the saga."""


@dataclass
class Exploration:
    """The statistics of an `explore` call in which every schedule passed.

    Attributes:
        schedules: The number of schedules that ran, including the one with no fault.
        never_ran: The names of the compensations that no schedule reached.
        endings: The number of schedules for each final status.
        needed_person: The schedules after which the saga needs an operator, and a retry cannot
            repair it. Each is a list of fault labels.
    """

    schedules: int = 0
    never_ran: list[str] = field(default_factory=list)
    endings: Counter[Status] = field(default_factory=Counter)
    needed_person: list[list[str]] = field(default_factory=list)

    def __str__(self) -> str:
        text = f"{self.schedules:,} schedules passed"
        if self.needed_person:
            text += f", {len(self.needed_person):,} of which left the saga needing an operator"
        return text + (f"; never ran: {', '.join(self.never_ran)}" if self.never_ran else "")


async def explore(
    scenario: Scenario,
    check: Check | None = None,
    *,
    depth: int = 1,
    only: Sequence[str] | None = None,
    rejections: RejectionsByStep | None = None,
    limit: int = 20_000,
    timeout: float = 60,
) -> Exploration:
    """Run `scenario` in process once for each schedule of faults, and check each result.

    A schedule is a list of fault labels, such as `["late action at reserve"]`. Schedules run in
    order of length, so the reported failure has as few faults as possible.

    Args:
        scenario: An async function that takes a `Harness`, resets the external state, starts a
            saga on that harness and returns its handle.
        check: A synchronous or async function that takes the final `Report` and asserts on the
            external state. It fails by raising an exception or by returning `False`. If an
            injected fault leaves the saga `STUCK`, the incident is retried before `check` runs.
        depth: The number of faults to combine in one schedule. With 0, only the schedule with no
            fault runs. With any other value, a compensation or a branch that only a fault reaches
            also has each of its own faults injected.
        only: The single schedule to run, as printed in a failure message.
        rejections: The `Rejected` instances to inject for each step, instead of those inferred
            from the step's code.
        limit: The maximum number of schedules.
        timeout: The timeout for one schedule, in seconds of real time.

    Returns:
        The statistics of the exploration.

    Raises:
        AssertionError: A schedule failed `check`, violated a built-in invariant or exceeded
            `timeout`. The message has the timeline and the call that reproduces the failure.
        InvalidValue: `depth` or `rejections` is invalid, or a fault in `only` was never reached.
        UsageError: The exploration needs more than `limit` schedules, or `scenario` did not return
            the handle of a saga on the harness that it received.
    """
    __tracebackhide__ = True
    if not (type(depth) is int and depth >= 0):
        raise InvalidValue(
            f"explore: depth={depth!r} must be a non-negative integer, such as 1 or 2"
        )
    runner = _ScheduleRunner(scenario, check, RejectionFinder(rejections or {}), timeout)
    if only is not None:
        run = await runner.run_schedule((only,) if isinstance(only, str) else tuple(only))
        if run.pending_faults:
            labels = dict.fromkeys(repr(point.fault_label) for point in run.skipped_points[:40])
            raise InvalidValue(
                f"explore: the faults {run.pending_faults} in only={only!r} were never reached; "
                f"use the labels of faults that were: {', '.join(labels)}"
            )
        return runner.build_exploration()
    # The search is breadth-first, so the first failing schedule has the minimum length.
    schedule_queue: deque[Schedule] = deque([()])
    queued_fault_sets: set[frozenset[str]] = set()
    covered_points: set[InjectionPoint] = set()
    while schedule_queue:
        schedule = schedule_queue.popleft()
        for point in (await runner.run_schedule(schedule)).candidate_points:
            reaches_new_branch = point not in covered_points and not point.is_retry
            max_length = depth + _MAX_EXTRA_FAULTS if depth and reaches_new_branch else depth
            extended_schedule = (*schedule, point.fault_label)
            if len(schedule) < max_length and frozenset(extended_schedule) not in queued_fault_sets:
                covered_points.add(point)
                queued_fault_sets.add(frozenset(extended_schedule))
                schedule_queue.append(extended_schedule)
        if len(queued_fault_sets) >= limit:
            raise UsageError(
                f"explore needs more than limit={limit:,} schedules at depth={depth}; "
                "use a smaller input or depth, or increase limit"
            )
    return runner.build_exploration()


class _ScheduleRunner:
    """Runs and verifies the schedules of one `explore` call, and collects their statistics."""

    def __init__(
        self,
        scenario: Scenario,
        check: Check | None,
        rejection_finder: RejectionFinder,
        timeout: float,
    ) -> None:
        self._scenario, self._check = scenario, check
        self._rejection_finder, self._timeout = rejection_finder, timeout
        self._exploration = Exploration()
        self._declared_compensations: dict[str, None] = {}  # Used as an ordered set.
        self._executed_compensations: set[str] = set()
        self._fault_free_status: Status | None = None

    def build_exploration(self) -> Exploration:
        self._exploration.never_ran = [
            name
            for name in self._declared_compensations
            if name not in self._executed_compensations
        ]
        return self._exploration

    async def run_schedule(self, schedule: Schedule) -> FaultInjectionRun:
        """Run the scenario with the faults in `schedule`. Raise `AssertionError` if it fails."""
        __tracebackhide__ = True
        self._exploration.schedules += 1
        async with FaultInjectionRun(schedule, self._rejection_finder) as run:
            timer = asyncio.timeout(self._timeout)
            try:
                async with timer:
                    await self._run_and_verify(run, schedule)
            except BaseException as error:
                # `pytest.fail` and an unmet `pytest.raises` raise `Failed`, a `BaseException`.
                is_test_failure = isinstance(error, Exception) or type(error).__name__ == "Failed"
                if not (is_test_failure and run.handles) or isinstance(error, _InvalidScenario):
                    raise
                if timer.expired():
                    reason = f"the schedule exceeded timeout={self._timeout:g} seconds of real time"
                else:
                    reason = f"{type(error).__name__}: {error}"
                raise AssertionError(self._format_failure(run, schedule, reason)) from error
        return run

    async def _run_and_verify(self, run: FaultInjectionRun, schedule: Schedule) -> None:
        __tracebackhide__ = True
        main_handle = await self._start_scenario(run, schedule)
        reports = {handle: await run.finish_saga(handle) for handle in run.handles}
        await run.deliver_all_requests()
        for handle, report in reports.items():
            run.timeline.append(f"final status: {report.status}")
            self._record_compensation_coverage(run, handle)
            if violation := find_violation(run, report):
                raise violation
        main_report = reports[main_handle]
        self._exploration.endings[main_report.status] += 1
        if not schedule:
            self._fault_free_status = main_report.status
        if any(report.status.needs_person for report in reports.values()):
            self._exploration.needed_person.append(list(schedule))
            # Partial effects are correct for a saga that needs an operator. `check` is written to
            # expect them only if the run with no fault has the same final status.
            if schedule and not (
                main_report.status is self._fault_free_status and main_report.status.needs_person
            ):
                return
        with run.bind_resources():
            check_result = self._check(main_report) if self._check else None
            if (await check_result if inspect.isawaitable(check_result) else check_result) is False:
                raise AssertionError("check returned False")

    async def _start_scenario(
        self, run: FaultInjectionRun, schedule: Schedule
    ) -> ProcessHandle[Any]:
        """Call the scenario with `run` as its harness, and return the handle of its main saga."""
        __tracebackhide__ = True
        try:
            handle = await self._scenario(run)
        except Refused, SagaError, StepError:
            # A fault ended the saga or an update before the scenario had finished with it.
            if not (schedule and run.handles):
                raise
            return run.handles[-1]
        if not (isinstance(handle, ProcessHandle) and handle in run.handles):
            raise _InvalidScenario(
                f"explore: scenario returned {handle!r}, but must return the handle of a saga on "
                "the harness that it receives: return await harness.start(a_saga, ...)"
            )
        return handle

    def _record_compensation_coverage(
        self, run: FaultInjectionRun, handle: ProcessHandle[Any]
    ) -> None:
        self._declared_compensations |= {
            action.name: None
            for action in run.list_declared_actions(handle)
            if isinstance(action, Compensation)
        }
        self._executed_compensations |= run.started_compensations

    def _format_failure(self, run: FaultInjectionRun, schedule: Schedule, reason: str) -> str:
        """Format the timeline of `run`, `reason` and the call that reproduces the failure."""
        faults = " + ".join(schedule) or "no injected fault"
        header = f"explore found a failure with {faults} (schedule {self._exploration.schedules}):"
        lines = [f"{number:>4}. {line}" for number, line in enumerate(format_timeline(run), 1)]
        arguments = [_get_function_name(self._scenario, default="scenario")]
        if self._check:
            arguments.append(f"check={_get_function_name(self._check, default='check')}")
        reproduction = f"await explore({', '.join(arguments)}, only={list(schedule)!r})"
        return "\n".join(
            [header, "", *lines, "", reason, "", "To reproduce:", f"    {reproduction}"]
        )


def _get_function_name(function: object, default: str) -> str:
    """Return the name of `function`, or `default` if that is not an identifier (`<lambda>`)."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else default
