"""Undocumented behaviour of the Temporal SDK and server. Docstrings name the dependent code."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio import activity, worker, workflow
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import (
    RawValue,
    RetryPolicy,
    SearchAttributeKey,
    SearchAttributePair,
    TypedSearchAttributes,
)
from temporalio.converter import PayloadConverter
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from temporalio.worker.workflow_sandbox import SandboxRestrictions

from sagas.analysis.library_objects import has_qualified_name
from sagas.definitions.step import get_activity_name
from sagas.runtimes.temporal.activities import NOT_REGISTERED_ERROR_TYPE
from sagas.runtimes.temporal.history.payloads import declare_raw_parameters
from sagas.runtimes.temporal.workflow.details_interceptor import METADATA_QUERY
from tests.support.backends import wait_until

TIMEOUT = timedelta(seconds=60)


@pytest.fixture(scope="module")
async def sdk_client(address):
    """A client without the library's plugin."""
    return await Client.connect(address)


@pytest.fixture
def create_worker(sdk_client, queue):
    def create_unsandboxed_worker(workflow_class, **options):
        runner = UnsandboxedWorkflowRunner()
        return Worker(
            sdk_client,
            task_queue=queue,
            workflows=[workflow_class],
            workflow_runner=runner,
            **options,
        )

    return create_unsandboxed_worker


@activity.defn(name="custom-name")
async def get_greeting() -> str:
    return "hello"


@workflow.defn
class CancelInterceptingWorkflow:
    @workflow.run
    async def run(self) -> list[bool]:
        observations = []

        def intercept_cancel(msg=None):
            observations.append(workflow.cancellation_reason() is not None)
            return True

        task = asyncio.current_task()
        task.cancel = intercept_cancel
        try:
            await workflow.wait_condition(lambda: bool(observations), timeout=TIMEOUT)
        finally:
            del task.cancel
        return observations

    @workflow.query
    def is_started(self) -> bool:
        return True


async def test_sdk_cancels_workflow_through_cancel_attribute_of_its_task(
    sdk_client, queue, create_worker
):
    """`transaction._intercept_cancellation` replaces `cancel` and reads the cancellation reason."""
    async with create_worker(CancelInterceptingWorkflow):
        handle = await sdk_client.start_workflow(
            CancelInterceptingWorkflow.run, id=queue, task_queue=queue
        )
        assert await handle.query(CancelInterceptingWorkflow.is_started)
        await handle.cancel()

        assert await handle.result() == [True]


def is_random_available():
    try:
        workflow.random()
    except BaseException:
        return False
    return True


random_availability = []


@workflow.defn
class EvictedWorkflow:
    @workflow.run
    async def run(self) -> None:
        before_eviction = is_random_available()
        try:
            await workflow.wait_condition(lambda: False)
        finally:
            random_availability.append((before_eviction, is_random_available()))


async def test_workflow_random_raises_only_during_eviction(sdk_client, queue, create_worker):
    """`TemporalRuntime.is_evicting` calls it. A worker without a cache evicts after every task."""
    random_availability.clear()

    async def has_been_evicted():
        return bool(random_availability)

    async with create_worker(EvictedWorkflow, max_cached_workflows=0):
        handle = await sdk_client.start_workflow(EvictedWorkflow.run, id=queue, task_queue=queue)
        await wait_until(has_been_evicted)
        await handle.terminate()

    assert random_availability[0] == (True, False)


@workflow.defn
class LocalActivityWorkflow:
    @workflow.run
    async def run(self) -> None:
        await workflow.execute_local_activity(
            get_greeting, activity_id="key-1", start_to_close_timeout=TIMEOUT
        )


async def test_local_activity_marker_has_type_id_time_and_result(sdk_client, queue, create_worker):
    """`history.reader` parses the marker that the SDK's Rust core writes."""
    started_at = time.time()
    async with create_worker(LocalActivityWorkflow, activities=[get_greeting]):
        handle = await sdk_client.start_workflow(
            LocalActivityWorkflow.run, id=queue, task_queue=queue
        )
        await handle.result()

    (attributes,) = [
        event.marker_recorded_event_attributes
        for event in (await handle.fetch_history()).events
        if event.HasField("marker_recorded_event_attributes")
    ]
    marker = json.loads(attributes.details["data"].payloads[0].data)
    completed_at = marker["complete_time"]["seconds"] + marker["complete_time"]["nanos"] / 1e9
    assert (marker["activity_type"], marker["activity_id"]) == ("custom-name", "key-1")
    assert started_at - 1 <= completed_at <= time.time() + 1
    assert [payload.data for payload in attributes.details["result"].payloads] == [b'"hello"']


@workflow.defn
class DetailsWorkflow:
    @workflow.run
    async def run(self) -> None:
        workflow.set_current_details("workflow details")


async def test_metadata_query_passes_through_interceptor_as_raw_value(
    sdk_client, queue, create_worker
):
    """`DetailsInterceptor` decodes and replaces the response to the Temporal UI's query."""
    responses = {}

    class RecordingInboundInterceptor(worker.WorkflowInboundInterceptor):
        async def handle_query(self, input):
            responses[input.query] = await self.next.handle_query(input)
            return responses[input.query]

    class RecordingInterceptor(worker.Interceptor):
        def workflow_interceptor_class(self, input):
            return RecordingInboundInterceptor

    async with create_worker(DetailsWorkflow, interceptors=[RecordingInterceptor()]):
        handle = await sdk_client.start_workflow(DetailsWorkflow.run, id=queue, task_queue=queue)
        await handle.result()
        await handle.query(METADATA_QUERY)

    response = responses["__temporal_workflow_metadata"]
    assert isinstance(response, RawValue)
    metadata = PayloadConverter.default.from_payload(response.payload, WorkflowMetadata)
    assert metadata.current_details == "workflow details"


@workflow.defn
class ActivityCallingWorkflow:
    @workflow.run
    async def run(self, activity_name: str, args: list[int]) -> list[str]:
        return await workflow.execute_activity(
            activity_name,
            args=args,
            start_to_close_timeout=TIMEOUT,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )


async def test_unregistered_activity_fails_with_not_found_error_type(
    sdk_client, queue, create_worker
):
    """`workflow.scheduling` recognizes a worker that lacks a step by this error type."""
    async with create_worker(ActivityCallingWorkflow, activities=[get_greeting]):
        with pytest.raises(WorkflowFailureError) as caught:
            await sdk_client.execute_workflow(
                ActivityCallingWorkflow.run, args=["unregistered", []], id=queue, task_queue=queue
            )

    assert caught.value.cause.cause.type == NOT_REGISTERED_ERROR_TYPE == "NotFoundError"


async def test_sdk_takes_parameter_types_from_assigned_signature(sdk_client, queue, create_worker):
    """`payloads.declare_raw_parameters` assigns `__signature__` and `__annotations__`."""

    async def get_argument_types(*values):
        return [type(value).__name__ for value in values]

    declare_raw_parameters(get_argument_types, 2)
    async with create_worker(
        ActivityCallingWorkflow, activities=[activity.defn(get_argument_types)]
    ):
        type_names = await sdk_client.execute_workflow(
            ActivityCallingWorkflow.run,
            args=["get_argument_types", [1, 2]],
            id=queue,
            task_queue=queue,
        )

    assert type_names == ["RawValue", "RawValue"]


async def test_sandbox_imports_main_script_as_temporal_main(address, queue):
    """`failures.get_class_path` and `failures._find_class` translate this module name."""
    script = Path(__file__).with_name("main_script.py")
    output = await asyncio.to_thread(
        subprocess.check_output, [sys.executable, script, address, queue], text=True, timeout=120
    )

    assert "__temporal_main__ __temporal_main__" in output.splitlines()


def test_activity_definition_attribute_has_activity_name():
    """`step.get_activity_name` reads it, because `sagas.definitions` cannot import the SDK."""
    assert vars(get_greeting)["__temporal_activity_definition"].name == "custom-name"
    assert get_activity_name(get_greeting) == "custom-name"
    assert get_activity_name(is_random_available) is None


def test_sandbox_matcher_finds_restricted_modules_and_members_by_path():
    """`workflow.sandbox` imports a global through the sandbox if `child_matcher` matches it."""
    matcher = SandboxRestrictions.invalid_module_members_default

    assert {"datetime", "os", "random", "time", "uuid"} <= matcher.children.keys()
    for path in ["time", "time.time", "datetime.datetime", "random.random", "uuid.uuid4"]:
        assert matcher.child_matcher(*path.split(".")), path
    for path in ["json", "json.dumps", "datetime.timedelta"]:
        assert matcher.child_matcher(*path.split(".")) is None, path


def test_workflow_functions_have_expected_qualified_names():
    """`sagas.analysis` recognizes them by name, so that it need not import the SDK."""
    unrestricted = workflow.unsafe.sandbox_unrestricted

    assert has_qualified_name(workflow.sleep, "temporalio", "sleep")
    assert has_qualified_name(unrestricted, "temporalio", "unsafe.sandbox_unrestricted")


async def test_server_rejects_unregistered_search_attribute_without_value(sdk_client, queue):
    """`client.start` recognizes missing search attributes by this status and message."""
    attributes = TypedSearchAttributes(
        [SearchAttributePair(SearchAttributeKey.for_keyword("Unregistered"), None)]
    )

    with pytest.raises(RPCError) as caught:
        await sdk_client.start_workflow(
            "Unused", id=queue, task_queue=queue, search_attributes=attributes
        )

    assert caught.value.status is RPCStatusCode.INVALID_ARGUMENT
    assert "attribute" in caught.value.message


@workflow.defn
class ConditionRaisingWorkflow:
    @workflow.run
    async def run(self) -> None:
        with suppress(Exception):
            await workflow.wait_condition(lambda: 1 / 0 > 0)


async def test_exception_in_condition_fails_workflow_task(create_worker, sdk_client, queue):
    """`replay_verifier` blocks a saga this way, because the saga's code cannot catch it."""

    async def get_failure_message():
        for event in (await handle.fetch_history()).events:
            if event.HasField("workflow_task_failed_event_attributes"):
                return event.workflow_task_failed_event_attributes.failure.message
        return None

    async with create_worker(ConditionRaisingWorkflow):
        handle = await sdk_client.start_workflow(
            ConditionRaisingWorkflow.run, id=queue, task_queue=queue
        )
        assert await wait_until(get_failure_message) == "division by zero"
        await handle.terminate()
