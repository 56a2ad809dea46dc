"""Adds a saga's details to the metadata query of the Temporal UI.

They are rendered when queried, so they cost nothing for a saga that nobody views.
"""

from typing import Any

from temporalio import worker
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.common import RawValue
from temporalio.converter import PayloadConverter

from sagas.engine.events import SagaClosed
from sagas.runtimes.temporal.ui.details import render_details
from sagas.runtimes.temporal.workflow.runtime import get_current_execution

METADATA_QUERY = "__temporal_workflow_metadata"


class DetailsInterceptor(worker.Interceptor):
    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return _DetailsInboundInterceptor


class _DetailsInboundInterceptor(worker.WorkflowInboundInterceptor):
    async def handle_query(self, input: worker.HandleQueryInput) -> Any:
        response = await self.next.handle_query(input)
        execution = get_current_execution()
        if input.query != METADATA_QUERY or execution is None:
            return response
        metadata = PayloadConverter.default.from_payload(response.payload, WorkflowMetadata)
        closes = [event for event in execution.events if isinstance(event, SagaClosed)]
        is_continued = any(event.is_continued for event in closes)
        details = render_details(execution.build_report(), is_continued=is_continued)
        # The workflow's own details come last, so that their Markdown cannot affect the saga's.
        metadata.current_details = f"{details}\n\n{metadata.current_details}".strip()
        return RawValue(PayloadConverter.default.to_payload(metadata))
