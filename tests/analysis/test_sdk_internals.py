"""Tests that fail when an SDK upgrade changes an internal that analysis or replay depends on."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from sagas.analysis.workflow_definition import get_workflow_definition
from sagas.worker.replay.core_errors import extract_failure_message
from sagas.worker.replay.history_files import load_history

HISTORY_FILE = Path(__file__).parents[1] / "histories" / "completed.json"
MESSAGE_WITH_ESCAPES = "a \"double-quoted\", 'single-quoted' and back\\slashed message"


@workflow.defn(dynamic=True)
class RaisingWorkflow:
    @workflow.run
    async def run(self, args: Sequence[RawValue]) -> None:
        raise RuntimeError(MESSAGE_WITH_ESCAPES)


@workflow.defn(dynamic=True)
class NondeterministicWorkflow:
    @workflow.run
    async def run(self, args: Sequence[RawValue]) -> None:
        await workflow.sleep(1)


@workflow.defn(name="custom-name")
class WorkflowWithHandlers:
    @workflow.run
    async def run(self) -> None: ...

    @workflow.update
    async def update_address(self) -> None: ...

    @workflow.signal
    async def approve_order(self) -> None: ...

    @workflow.query
    def get_status(self) -> str:
        return ""


async def get_replay_failure(workflow_class):
    with ThreadPoolExecutor(1) as executor:
        replayer = Replayer(
            workflows=[workflow_class],
            workflow_runner=UnsandboxedWorkflowRunner(),
            workflow_task_executor=executor,
        )
        history = load_history(HISTORY_FILE)
        result = await replayer.replay_workflow(history, raise_on_replay_failure=False)
    return result.replay_failure


async def test_exception_message_is_extracted_from_core_error_text():
    error_text = str(await get_replay_failure(RaisingWorkflow))
    assert error_text != MESSAGE_WITH_ESCAPES
    assert extract_failure_message(error_text) == MESSAGE_WITH_ESCAPES


async def test_nondeterminism_message_is_extracted_from_core_error_text():
    failure = await get_replay_failure(NondeterministicWorkflow)
    assert isinstance(failure, workflow.NondeterminismError)
    message = extract_failure_message(str(failure))
    assert message != str(failure)
    assert message.startswith("[TMPRL1100] Nondeterminism error: ")


def test_error_text_without_message_field_is_returned_unchanged():
    assert extract_failure_message("connection closed") == "connection closed"


def test_workflow_definition_has_name_run_method_and_handlers():
    definition = get_workflow_definition(WorkflowWithHandlers)
    assert definition.name == "custom-name"
    assert definition.entry_points == [
        WorkflowWithHandlers.run,
        WorkflowWithHandlers.approve_order,
        WorkflowWithHandlers.update_address,
    ]


class UndecoratedSubclass(WorkflowWithHandlers): ...


@pytest.mark.parametrize(
    "value", [UndecoratedSubclass, WorkflowWithHandlers(), WorkflowWithHandlers.run, None]
)
def test_only_decorated_class_has_workflow_definition(value):
    assert get_workflow_definition(value) is None
