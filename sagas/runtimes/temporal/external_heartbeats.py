"""Passes the heartbeat details of an external step from one scheduled activity to the next.

The engine schedules the first attempt as an activity of its own, and Temporal keeps the details
only within one activity. A timeout stores them in the history. For an exception, the worker adds
them to the failure. The next activity reads them from there, because a header bypasses the codec.
"""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_json
from temporalio import activity, client, exceptions, worker
from temporalio.api.common.v1 import Payloads
from temporalio.api.failure.v1 import Failure
from temporalio.converter import DataConverter

from sagas.definitions.checkpoint import MAX_CHECKPOINT_BYTES
from sagas.runtimes.temporal.heartbeats import get_serialization_context
from sagas.runtimes.temporal.history.names import HEARTBEAT_DETAILS_KEY, HEARTBEAT_HEADER
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.throttling import get_retrying_client


def get_heartbeat_details(error: BaseException | None) -> str | None:
    """Return the last details of the attempt that failed with `error`, as base64 `Payloads`."""
    if isinstance(error, exceptions.TimeoutError) and error.failure:
        return _encode_payloads(error.failure.timeout_failure_info.last_heartbeat_details)
    if isinstance(error, exceptions.ApplicationError) and error.details:
        last_value = error.details[-1]
        return last_value.get(HEARTBEAT_DETAILS_KEY) if isinstance(last_value, dict) else None
    return None


class ExternalHeartbeatInterceptor(worker.ActivityInboundInterceptor):
    """Affects only an activity with `HEARTBEAT_HEADER`, which is true if there are details."""

    def __init__(
        self, next: worker.ActivityInboundInterceptor, worker_client: client.Client
    ) -> None:
        super().__init__(next)
        self._client = worker_client

    def init(self, outbound: worker.ActivityOutboundInterceptor) -> None:
        self._outbound = _OutboundInterceptor(outbound)
        super().init(self._outbound)

    def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        if HEARTBEAT_HEADER in input.headers:
            return self._execute_external_step(input)
        return self.next.execute_activity(input)

    async def _execute_external_step(self, input: worker.ExecuteActivityInput) -> Any:
        info, outbound = self._outbound.info(), self._outbound
        converter = self._client.data_converter.with_context(get_serialization_context(info))
        if input.headers[HEARTBEAT_HEADER].data == b"true" and not info.heartbeat_details:
            outbound.earlier_details = await self._fetch_earlier_details(info, converter)
        try:
            return await self.next.execute_activity(input)
        except Exception as error:
            if not outbound.last_details:
                raise
            payload_converter, failure = converter.payload_converter, Failure()
            payloads = Payloads(payloads=payload_converter.to_payloads(outbound.last_details))
            converter.failure_converter.to_failure(error, payload_converter, failure)
            text = _encode_payloads(payloads)
            if not (text and failure.HasField("application_failure_info")):
                raise
            value = wrap_json(to_json({HEARTBEAT_DETAILS_KEY: text}))
            failure.application_failure_info.details.payloads.append(value.payload)
            raise converter.failure_converter.from_failure(failure, payload_converter) from error

    async def _fetch_earlier_details(
        self, info: activity.Info, converter: DataConverter
    ) -> Sequence[Any]:
        assert info.workflow_id
        run = get_retrying_client(self._client).get_workflow_handle(
            info.workflow_id, run_id=info.workflow_run_id
        )
        scheduled_event_ids, text = set(), None
        async for event in run.fetch_history_events():
            if event.activity_task_scheduled_event_attributes.activity_id == info.activity_id:
                scheduled_event_ids.add(event.event_id)
            for attributes in (
                event.activity_task_failed_event_attributes,
                event.activity_task_timed_out_event_attributes,
            ):
                if attributes.scheduled_event_id in scheduled_event_ids:
                    error = await converter.decode_failure(attributes.failure)
                    text = get_heartbeat_details(error) or text
        payloads = Payloads.FromString(b64decode(text or "")).payloads
        return converter.payload_converter.from_payloads(payloads)


class _OutboundInterceptor(worker.ActivityOutboundInterceptor):
    earlier_details: Sequence[Any] = ()
    last_details: Sequence[Any] = ()

    def info(self) -> activity.Info:
        info = self.next.info()
        if self.earlier_details:
            return replace(info, heartbeat_details=self.earlier_details)
        return info

    def heartbeat(self, *details: Any) -> None:
        self.last_details = details
        self.next.heartbeat(*details)


def _encode_payloads(payloads: Payloads) -> str | None:
    data = payloads.SerializeToString()
    return b64encode(data).decode() if 0 < len(data) <= MAX_CHECKPOINT_BYTES else None
