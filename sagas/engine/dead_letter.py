"""Sends the report to the `dead_letter` step when a saga needs an operator."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from sagas.definitions.errors import InvalidValue
from sagas.definitions.report import Phase, Report
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.serialization import Json
from sagas.definitions.step import Step
from sagas.engine.cancellation import set_result_if_pending
from sagas.engine.dispatcher import Dispatcher, build_request
from sagas.engine.event_log import EventLog
from sagas.engine.events import CallStarted
from sagas.engine.keys import KeyGenerator
from sagas.engine.limits import MAX_PAYLOAD_BYTES
from sagas.engine.runtime import Runtime

_CLOSE_TIMEOUT = 60.0


@dataclass(eq=False)
class DeadLetterSender:
    _runtime: Runtime
    _log: EventLog
    _keys: KeyGenerator
    _dispatcher: Dispatcher
    _step: Step[[Report], Any] | None
    _deliveries: list[tuple[asyncio.Task[None], asyncio.Future[None]]] = field(default_factory=list)
    """The task of each delivery, with the future that cancels it."""

    def has_pending_delivery(self) -> bool:
        return any(not task.done() for task, _ in self._deliveries)

    def send_dead_letter(self, settings: SagaSettings) -> None:
        """Start a delivery to each `dead_letter` step around the scope that has `settings`."""
        recipients: dict[object, tuple[Step[[Report], Any], str | None]] = {}
        if self._step:
            recipients[self._step.original] = self._step, None
        for step, task_queue in settings.nested_dead_letters:
            if step.original not in recipients and self._runtime.uses_rule("nested-dead-letter"):
                recipients[step.original] = step, task_queue
        for step, task_queue in recipients.values():
            cancel_requested = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(self._deliver_report(step, task_queue, cancel_requested))
            self._deliveries.append((task, cancel_requested))

    async def finish_deliveries(self, *, should_cancel: bool) -> None:
        """Wait for the deliveries. Cancel them now if `should_cancel`, otherwise after 60 s."""
        for task, cancel_requested in self._deliveries:
            if should_cancel:
                set_result_if_pending(cancel_requested)
            elif not task.done():
                task.get_loop().call_later(_CLOSE_TIMEOUT, set_result_if_pending, cancel_requested)
        for task, _ in self._deliveries:
            await task

    async def _deliver_report(
        self,
        step: Step[[Report], Any],
        default_task_queue: str | None,
        cancel_requested: asyncio.Future[None],
    ) -> None:
        report = self._log.build_report()
        try:
            args = serialize_truncated_report(step, report)
        except (InvalidValue, TypeError) as error:
            self._runtime.log_warning(f"the dead letter was not sent: {error}")
            return
        key = self._keys.allocate_dead_letter_key()
        request = build_request(
            CallStarted(asyncio.get_running_loop().time(), 0, step.name, key, Phase.AUXILIARY),
            step,
            args,
            timeout=step.settings.timeout,
            retries=[step.settings.retry],
            has_default_attempt_limit=True,
            task_queue=step.settings.task_queue or default_task_queue,
        )
        outcome = await self._dispatcher.dispatch_request(request, cancel_requested)
        if outcome.failure and not cancel_requested.done():
            self._runtime.log_warning(
                f"the dead letter {step.name} failed with {outcome.failure.type}"
            )


def serialize_truncated_report(step: Step[[Report], Any], report: Report) -> list[Json]:
    """Return the arguments for `step`, halving the lists of `report` until it fits a payload."""
    # The copy has every field set, so its JSON has no metadata about unset fields.
    report = Report.model_validate(report.model_dump())
    for model in (report, *report.steps, *report.incidents):
        model.model_fields_set.update(type(model).model_fields)
    while len((args := step.signature.serialize_arguments([report], {}))[0]) > MAX_PAYLOAD_BYTES:
        report.steps = report.steps[len(report.steps) // 2 + 1 :]
        report.incidents = report.incidents[: len(report.incidents) // 2]
        report.repairs = report.repairs[len(report.repairs) // 2 + 1 :]
    return args
