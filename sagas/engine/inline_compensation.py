"""Inline compensations: `undo_with` functions, which run as workflow code and call steps."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from sagas.definitions.context import StepContext, running_body, running_step
from sagas.definitions.errors import InvalidValue, StepFailed, UsageError
from sagas.definitions.report import Phase
from sagas.definitions.retry import remove_limits
from sagas.definitions.serialization import Json
from sagas.definitions.step import Step, deserialize_activity_arguments
from sagas.definitions.workflow_api import SagaBody
from sagas.engine.cancellation import wait_deferring_cancellation
from sagas.engine.confirmation import resolve_confirmation
from sagas.engine.dispatcher import Dispatcher, build_request, build_step_error
from sagas.engine.events import CallStarted
from sagas.engine.failures import Blocked, Failure, serialize_exception
from sagas.engine.keys import derive_key, derive_retry_key
from sagas.engine.limits import MAX_PAYLOAD_BYTES, get_size_error
from sagas.engine.runtime import Outcome, Runtime
from sagas.engine.scope import StepRecord
from sagas.engine.signals import SignalQueues
from sagas.engine.task_tracker import TaskTracker


class InlineCompensation:
    """One execution of the inline compensation of `record`, and the `SagaBody` that it sees.

    Its steps are retried like compensations, and get the same keys in every execution.
    """

    def __init__(
        self,
        runtime: Runtime,
        tasks: TaskTracker,
        dispatcher: Dispatcher,
        signals: SignalQueues,
        record: StepRecord,
    ) -> None:
        self._runtime, self._tasks, self._dispatcher = runtime, tasks, dispatcher
        self._record = record
        self._call_counts: Counter[str] = Counter()
        self._call_tasks: list[asyncio.Task[Outcome]] = []
        self.command_handles: list[asyncio.Future[Any]] = []
        """The activities and child workflows that the function started without a step."""
        self.receive_signal = signals.receive_signal
        self.get_current_time = runtime.get_current_time
        self.generate_uuid = runtime.generate_uuid
        self.is_patched = runtime.is_patched
        self.uses_rule = runtime.uses_rule

    async def run_function(self, name: str) -> Outcome:
        """Run the function `name` in the current task, and wait for every step that it started.

        Raises:
            Blocked: The function has a code defect, such as nondeterminism.
        """
        record, runtime = self._record, self._runtime
        if record.compensation is None:
            message = f"this worker does not have {name}; pass step {record.name} to the Worker"
            return Outcome(failure=serialize_exception(UsageError(message)))
        body: SagaBody = self
        running_body.set(body)
        running_step.set(StepContext(record.key, record.compensation_key, runtime.saga_id, 1, name))
        outcome = Outcome()
        try:
            args, kwargs = deserialize_activity_arguments(
                record.compensation, record.compensation_args
            )
            await runtime.bind_to_sandbox(record.compensation.fn)(*args, **kwargs)
        except (Exception, asyncio.CancelledError) as error:
            if runtime.is_evicting():
                raise
            outcome.failure = serialize_exception(error)
            if runtime.should_fail_task(error) and runtime.uses_rule("inline-defects"):
                raise Blocked(f"{outcome.failure}, raised in {name}") from error
        unawaited_failure = await self._wait_for_calls()
        if unawaited_failure and not outcome.failure and self.uses_rule("inline-unawaited-failure"):
            outcome.failure = unawaited_failure
        return outcome

    async def _wait_for_calls(self) -> Failure | None:
        """Wait for the calls that the function left in flight, and return their first failure."""
        pending_tasks = {task for task in self._call_tasks if not task.done()}
        failures = []
        for handle in [handle for handle in self.command_handles if not handle.done()]:
            if self.uses_rule("inline-unawaited-commands"):
                try:
                    await wait_deferring_cancellation(self._runtime, handle)
                except (Exception, asyncio.CancelledError) as error:
                    if self._runtime.is_evicting():
                        raise
                    failures.append(serialize_exception(error))
        for task in self._call_tasks:
            if (failure := (await task).failure) and task in pending_tasks:
                failures.append(failure)
        return failures[0] if failures else None

    async def call_step(
        self, step: Step[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        data = step.signature.serialize_arguments(args, kwargs, self._runtime.uses_rule)
        result = await self._execute_step(step, data)
        value = step.signature.result_type.deserialize(result)
        if step.confirmation_definition:  # As after the pivot, nothing compensates this call.
            confirmation = resolve_confirmation(step, self._record.settings)
            await self._execute_step(confirmation, [result, *data])
        return value

    async def _execute_step(self, step: Step[..., Any], data: list[Json]) -> Json:
        record, now = self._record, asyncio.get_running_loop().time()
        if message := self._get_size_error("its input", data):
            raise StepFailed(f"step {step.name} was not started: {message}")
        self._call_counts[step.name] += 1
        call_id = f"{step.name} {self._call_counts[step.name]}"
        key = record.inline_call_keys.get(call_id) or derive_key(record.compensation_key, call_id)
        request = build_request(
            CallStarted(now, record.call_number, step.name, key, Phase.AUXILIARY),
            step,
            data,
            timeout=step.settings.timeout or record.settings.timeout,
            retries=[record.settings.compensation_retry, remove_limits(step.settings.retry)],
            has_default_attempt_limit=False,
            task_queue=step.settings.task_queue or record.settings.nested_task_queue,
        )
        request.policy.max_result_bytes = self._runtime.get_max_json_size(MAX_PAYLOAD_BYTES)
        task = self._tasks.create_task(
            self._dispatcher.dispatch_request(request, self._tasks.abort_requested)
        )
        self._call_tasks.append(task)
        if await wait_deferring_cancellation(self._runtime, task):
            raise asyncio.CancelledError
        outcome = task.result()
        if not outcome.is_definite_failure:
            record.used_inline_keys.add(key)
        elif key not in record.used_inline_keys:
            record.inline_call_keys[call_id] = derive_retry_key(key)
        if outcome.failure:
            raise build_step_error(step.name, outcome.failure)
        assert outcome.result
        if message := self._get_size_error(f"the result of {step.name}", [outcome.result]):
            raise build_step_error(step.name, serialize_exception(InvalidValue(message)))
        return outcome.result

    def _get_size_error(self, label: str, values: Sequence[Json]) -> str | None:
        message = get_size_error(label, self._runtime.get_stored_size(values))
        return message if message and self.uses_rule("inline-size-limit") else None

    def _raise_unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            "an undo_with function or a saga's compensation may call steps, "
            "but no saga, savepoint or pivot, and may acquire no lock"
        )

    def publish_event(self, *_: Any) -> NoReturn:
        raise UsageError("an undo_with function cannot publish an event or handle an update")

    set_update_handler = publish_event
    call_saga = call_child = execute_pivot = open_savepoint = _raise_unsupported
    acquire_lock = continue_as_new = should_continue_as_new = _raise_unsupported
