"""The activity's side of a batch: runs each step as an activity of its own would run."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from temporalio import activity, client, worker
from temporalio.bridge.proto.workflow_commands import ScheduleLocalActivity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from sagas.definitions.serialization import Json
from sagas.definitions.step import get_activity_name
from sagas.engine.failures import Failure, serialize_exception
from sagas.engine.limits import MAX_PAYLOAD_BYTES
from sagas.runtimes.temporal.history.local_batch import add_timestamp, write_local_batch
from sagas.runtimes.temporal.history.names import BATCH_HEADER, UNRECORDED_RESULT_ERROR_TYPE
from sagas.runtimes.temporal.history.payloads import extract_json, wrap_json
from sagas.runtimes.temporal.history.schema import AttemptFailure, write_local_result
from sagas.runtimes.temporal.local_batches.batch import Group, LocalBatch, open_batches
from sagas.runtimes.temporal.payload_sizes import PayloadSizes

type _RunStep = Callable[[], Awaitable[object]]

# These are the SDK's defaults.
_DEADLOCK_SECONDS = 2.0
_MAX_CONCURRENT_STEPS = 100
_MAX_THREADS = 500

# Temporal warns about a payload at a quarter of its limit.
_SEQUENCE_SIZE_FRACTION = 0.25

_UNRECORDED_RESULT = Failure(
    UNRECORDED_RESULT_ERROR_TYPE,
    "the results of the parallel local steps were too large to record together",
    [UNRECORDED_RESULT_ERROR_TYPE],
)

_current_executor: ContextVar[_BatchExecutor] = ContextVar("sagas.batch_executor")


@contextmanager
def serve_batches(sdk_worker: worker.Worker, sizes: PayloadSizes) -> Iterator[None]:
    """Run the batches of `sdk_worker`, which must run inside the block."""
    threads = ThreadPoolExecutor(_MAX_THREADS, "sagas_workflow")
    try:
        with _current_executor.set(_BatchExecutor(sdk_worker, sizes, threads)):
            yield
    finally:
        threads.shutdown(wait=False)


class BatchInterceptor(client.Interceptor, worker.Interceptor):
    """Must be the worker's first interceptor. It has no effect on other activities."""

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _InboundInterceptor(next) if activity.info().is_local else next


class _InboundInterceptor(worker.ActivityInboundInterceptor):
    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        if BATCH_HEADER not in input.headers:
            return await self.next.execute_activity(input)
        batch = open_batches.pop(input.headers[BATCH_HEADER].data, None)
        if batch is None:
            raise ApplicationError("the workflow was evicted", non_retryable=True)
        run_first = partial(self.next.execute_activity, input)
        return wrap_json(await _current_executor.get().run_batch(batch, run_first))


class _BatchExecutor:
    def __init__(self, sdk_worker: worker.Worker, sizes: PayloadSizes, threads: Executor) -> None:
        config = sdk_worker.config(active_config=True)
        self._functions = {get_activity_name(fn): fn for fn in config["activities"]}
        interceptors = [*sdk_worker.client.config(active_config=True)["interceptors"]]
        self._interceptors = [
            interceptor
            for interceptor in reversed([*interceptors, *config["interceptors"]])
            if isinstance(interceptor, worker.Interceptor)
            and not isinstance(interceptor, BatchInterceptor)
        ]
        self._threads = config["workflow_task_executor"] or threads
        self._slots = asyncio.Semaphore(
            config["max_concurrent_local_activities"] or _MAX_CONCURRENT_STEPS
        )
        self._max_bytes = sizes.get_max_json_size(MAX_PAYLOAD_BYTES)
        # For a debugger, the SDK runs workflow code on the event loop's thread.
        self._is_debugging = config["debug_mode"] or bool(os.environ.get("TEMPORAL_DEBUG"))

    async def run_batch(self, batch: LocalBatch, run_first: _RunStep) -> Json:
        """Run the groups of `batch`, and return the JSON for its marker."""
        loop, stored, size = asyncio.get_running_loop(), list[Json](), 0
        offset = batch.template.timestamp.ToNanoseconds() / 1e9 - time.monotonic()
        task, batch.group_task = batch.group_task, None
        results = await (task or _start_task(self._run_group(batch.group, run_first)))
        while time.monotonic() < batch.deadline and not self._is_debugging:
            timestamp = offset + time.monotonic()
            advanced = loop.run_in_executor(self._threads, batch.advance, results, timestamp)
            await asyncio.wait([advanced], timeout=_DEADLOCK_SECONDS)
            if advanced.done() and not advanced.result():
                break
            stored += [add_timestamp(result, timestamp) for result in results]
            size += sum(map(len, results))
            # If it has not returned, the SDK detects the deadlock in the next activation.
            if not advanced.done() or not (results := await self._run_next_group(batch, size)):
                break
        batch.result_count = len(stored)
        return write_local_batch(stored or results)

    async def _run_next_group(self, batch: LocalBatch, size: int) -> list[Json]:
        """Return the results of the next group, or none if the next batch must record them."""
        group, seconds = batch.group, batch.deadline - time.monotonic()
        timeouts = [step.start_to_close_timeout.seconds for step in group]
        if not group or seconds <= 0 or max(timeouts) > batch.timeout:
            return []
        batch.group_task = task = _start_task(self._run_group(group, None))
        if not task.done():
            try:
                await asyncio.wait([task], timeout=seconds)
            except asyncio.CancelledError:
                task.cancel()
                await asyncio.wait([task])
                raise
        if not task.done() or task.cancelled() or task.exception():
            return []
        size += sum(map(len, task.result()))
        if size > self._max_bytes * _SEQUENCE_SIZE_FRACTION or time.monotonic() >= batch.deadline:
            return []
        batch.group_task = None
        return task.result()

    async def _run_group(self, group: Group, run_first: _RunStep | None) -> list[Json]:
        runs: list[_RunStep] = [partial(self._run_step, step) for step in group]
        runs[0] = run_first or runs[0]
        if len(group) == 1:
            return [extract_json(await runs[0]())]
        tasks = list(map(_start_task, map(self._run_parallel_step, group, runs, strict=True)))
        if not all(task.done() for task in tasks):
            await asyncio.gather(*tasks, return_exceptions=True)
        return self._limit_size(group, [task.result() for task in tasks])

    async def _run_parallel_step(self, step: ScheduleLocalActivity, run_step: _RunStep) -> Json:
        async with self._slots:
            try:
                return extract_json(await run_step())
            except Exception as error:  # An interceptor raised it.
                return _write_failure(step, serialize_exception(error))

    def _limit_size(self, group: Group, results: list[Json]) -> list[Json]:
        """Drop the largest of `results` until the rest fit in a marker."""
        excess = sum(map(len, results)) - self._max_bytes
        if excess <= 0:
            return results
        failures = [_write_failure(step, _UNRECORDED_RESULT) for step in group]
        savings = [
            len(result) - len(failure) for result, failure in zip(results, failures, strict=True)
        ]
        for index in sorted(range(len(group)), key=savings.__getitem__, reverse=True):
            if excess > 0 and savings[index] > 0:
                results[index], excess = failures[index], excess - savings[index]
        return results

    async def _run_step(self, step: ScheduleLocalActivity) -> object:
        """Run `step` with its own `activity.info()` and its own chain of interceptors."""
        context, now = activity._Context.current(), datetime.now(UTC)
        info = _copy_with(
            context.info(),
            activity_id=step.activity_id,
            activity_type=step.activity_type,
            scheduled_time=now,
            current_attempt_scheduled_time=now,
            started_time=now,
            start_to_close_timeout=timedelta(seconds=step.start_to_close_timeout.seconds),
            heartbeat_details=[],
        )
        activity._Context.set(
            _copy_with(context, info=lambda: info, _logger_details=None, _metric_meter=None)
        )
        inbound: worker.ActivityInboundInterceptor = _StepFunction()
        for interceptor in self._interceptors:
            inbound = interceptor.intercept_activity(inbound)
        inbound.init(_StepOutbound(info))
        fn, args = self._functions[step.activity_type], list(map(RawValue, step.arguments))
        return await inbound.execute_activity(
            worker.ExecuteActivityInput(fn, args, None, step.headers)
        )


class _StepFunction(worker.ActivityInboundInterceptor):
    """The end of a step's chain of inbound interceptors."""

    def __init__(self) -> None:
        pass

    def init(self, outbound: worker.ActivityOutboundInterceptor) -> None:
        context = activity._Context.current()
        context.info, context.heartbeat = outbound.info, outbound.heartbeat

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        return await input.fn(*input.args)


class _StepOutbound(worker.ActivityOutboundInterceptor):
    """The end of a step's chain of outbound interceptors. A local activity has no heartbeats."""

    def __init__(self, info: activity.Info) -> None:
        self._info = info

    def info(self) -> activity.Info:
        return self._info

    def heartbeat(self, *details: Any) -> None:
        pass


def _copy_with[T](instance: T, **changes: object) -> T:
    """Like `dataclasses.replace`, in a tenth of the time."""
    copy = object.__new__(type(instance))
    vars(copy).update(vars(instance), **changes)
    return copy


def _start_task[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task has its own context variables. It starts at once, since most steps are short."""
    return asyncio.Task(coroutine, loop=asyncio.get_running_loop(), eager_start=True)


def _write_failure(step: ScheduleLocalActivity, failure: Failure) -> Json:
    *args, record = (extract_json(RawValue(payload)) for payload in step.arguments)
    return write_local_result(record, None, args, AttemptFailure(1, failure), None).payload.data
