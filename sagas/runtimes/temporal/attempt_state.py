"""The heartbeat details of an attempt: the application's own, then the library's summary.

A heartbeat replaces all details, so the automatic heartbeats, `activity.heartbeat()` and
`save_checkpoint()` send the same combined list.
"""

import asyncio
import logging
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from sagas.definitions.checkpoint import MAX_CHECKPOINT_BYTES, Checkpoint
from sagas.engine.call_policy import Progress
from sagas.runtimes.temporal.attempt_history import (
    can_infer_clean_failure,
    read_attempt_history,
    split_heartbeat_details,
)
from sagas.runtimes.temporal.heartbeats import RunningAttempt, get_serialization_context
from sagas.runtimes.temporal.history.schema import ATTEMPT_SUMMARY, AttemptSummary

logger = logging.getLogger("sagas")

current_attempt_state: ContextVar[AttemptState] = ContextVar("sagas.attempt_state")


class AttemptState:
    """The state that a managed activity shares with `StepInterceptor`.

    Args:
        info: The activity, as the SDK describes it.
        send_heartbeat: The SDK's heartbeat function, which must be called on the event loop.

    Attributes:
        info: The activity, with only the application's heartbeat details.
        response: For a failed attempt, what the SDK gets in place of the step's exception.
    """

    def __init__(self, info: activity.Info, send_heartbeat: Callable[..., None]) -> None:
        self.info, self._summary = split_heartbeat_details(info)
        self.history = read_attempt_history(self.info, self._summary)
        self.response: ApplicationError | RawValue | None = None
        self.checkpoint = Checkpoint(on_save=self._request_encoding)
        self._send_heartbeat = send_heartbeat
        self._payloads: Sequence[Payload] = ()
        self._deferred_attempts = 0
        self._attempt: RunningAttempt | None = None
        self._encoding_task: asyncio.Task[None] | None = None
        self._has_new_details = self._is_stopped = False

    def restore_progress(self, requested: Progress | None) -> Progress:
        """Return the progress of the earlier attempts. `requested` is that of earlier requests."""
        progress = requested or Progress()
        if summary := self._summary:
            source = progress if self.history.was_reset else summary.progress
            progress = replace(summary.progress, deferred_attempts=source.deferred_attempts)
        self.checkpoint.data = progress.checkpoint
        self._deferred_attempts = progress.deferred_attempts
        if self.info.heartbeat_details:
            self._payloads = activity.payload_converter().to_payloads(self.info.heartbeat_details)
        elif progress.heartbeat_details:
            self._payloads = Payloads.FromString(b64decode(progress.heartbeat_details)).payloads
            details = activity.payload_converter().from_payloads(self._payloads)
            self.info = replace(self.info, heartbeat_details=details)
        return progress

    async def attach_heartbeats(self, attempt: RunningAttempt) -> None:
        """Make the heartbeats of `attempt` carry the details, starting with the inherited ones."""
        self._attempt = attempt
        if self.info.is_local:
            return
        self._loop, self._context = asyncio.get_running_loop(), copy_context()
        if self._summary:
            attempt.set_details(*await self._encode_details(), is_new=False)

    def record_heartbeat(self, details: Sequence[Any]) -> None:
        """Handle the application's `activity.heartbeat(*details)`, from any thread."""
        if self._attempt is None:
            summary = [ATTEMPT_SUMMARY.to_payload(self._summary)] if self._summary else []
            self._send_heartbeat(*details, *summary)
        elif details or self._payloads:
            self._payloads = activity.payload_converter().to_payloads(details)
            self._request_encoding()

    def stop_heartbeats(self) -> None:
        self._is_stopped = True
        if self._encoding_task:
            self._encoding_task.cancel()

    def export_progress(self, progress: Progress | None) -> Progress | None:
        """Return `progress` with the heartbeat details, for a retry that the engine schedules."""
        data = Payloads(payloads=self._payloads).SerializeToString()
        if not data or len(data) > MAX_CHECKPOINT_BYTES:
            return progress
        return replace(progress or Progress(), heartbeat_details=b64encode(data).decode())

    def save_failure(
        self, progress: Progress | None, next_attempt_seconds: float, *, is_interruption: bool
    ) -> None:
        """Tell the next attempt, due at that offset from scheduling, how this one ended."""
        if progress:
            self._deferred_attempts = progress.deferred_attempts
        has_state = progress or self._summary or self._payloads or self.history.was_interrupted
        is_inferred = can_infer_clean_failure(self.info, next_attempt_seconds)
        if not self.info.is_local and (has_state or is_interruption or not is_inferred):
            # The SDK also attaches the last details to the failure.
            self._send_heartbeat(*self._build_details(True, is_interruption))

    def _build_details(self, is_finished: bool, is_interruption: bool) -> list[RawValue]:
        summary = AttemptSummary(
            self.info.attempt,
            self.history.attempt_count,
            Progress(self.checkpoint.data, self._deferred_attempts),
            is_finished,
            self.history.was_interrupted or is_interruption,
        )
        return [*map(RawValue, self._payloads), ATTEMPT_SUMMARY.to_payload(summary)]

    async def _encode_details(self) -> tuple[list[RawValue], list[Payload]]:
        converter = activity.client().data_converter
        converter = converter.with_context(get_serialization_context(self.info))
        details = self._build_details(False, False)
        return details, await converter.encode(details)

    def _request_encoding(self) -> None:
        if not (self.info.is_local or self._has_new_details or self._is_stopped):
            self._has_new_details = True
            self._loop.call_soon_threadsafe(self._start_encoding, context=self._context)

    def _start_encoding(self) -> None:
        if self._encoding_task is None and not self._is_stopped:
            self._encoding_task = asyncio.create_task(self._encode_new_details())

    async def _encode_new_details(self) -> None:
        """One task encodes at a time, so that older details never replace newer ones."""
        assert self._attempt
        while self._has_new_details:
            self._has_new_details = False
            try:
                self._attempt.set_details(*await self._encode_details(), is_new=True)
            except Exception:
                name = self.info.activity_type
                logger.exception("the checkpoint or heartbeat details of %s were not encoded", name)
        self._encoding_task = None
