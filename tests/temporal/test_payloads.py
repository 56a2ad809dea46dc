"""Codecs that merge or expand payloads, external storage, and the application's converter."""

import asyncio
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution, WorkflowType
from temporalio.converter import (
    AdvancedJSONEncoder,
    CompositePayloadConverter,
    DataConverter,
    DefaultPayloadConverter,
    JSONPlainPayloadConverter,
    JSONTypeConverter,
)

import sagas
from sagas import Conflict, InvalidValue, RolledBack, Signal, StepFailed, Stuck, pivot, saga, step
from tests.support.backends import ProcessBackend, TemporalBackend, wait_for_error, wait_for_report
from tests.support.converters import (
    HexCodec,
    Label,
    LabelConverter,
    MergingCodec,
    create_storage_converter,
)
from tests.support.ledger import ONE_ATTEMPT, Declined

proceed_signal = Signal[str]("proceed")


def define_upload_saga(compensated):
    """Return a saga that uploads its input, and rolls back after `proceed_signal`."""

    @step
    async def upload_text(text: str, repeat_count: int) -> str:
        return text * repeat_count

    @upload_text.compensation
    async def delete_text(result: str | None, text: str, repeat_count: int) -> None:
        compensated.append((len(result or ""), len(text), repeat_count))

    @saga
    async def publish_text(text: str, repeat_count: int) -> None:
        await upload_text(text, repeat_count)
        await proceed_signal.wait()
        raise Declined

    return publish_text


async def terminate_when_waiting(backend, handle):
    await wait_for_report(handle, lambda report: report.waiting_for)
    await backend.client.get_workflow_handle(handle.id).terminate()


async def run_show(address, saga_id, *options, **environment):
    return await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-m", "sagas.cli", "show", saga_id, "--address", address, *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("local", [False, True])
async def test_merging_codec_supports_rollback_replay_recovery_and_conflicts(address, queue, local):
    client, compensated = await sagas.connect(address, codec=MergingCodec()), []
    publish_text = define_upload_saga(compensated).options(local=local, task_queue=queue)
    async with TemporalBackend(client, queue) as backend:
        rolled_back = await backend.start_saga(publish_text, "ab", 2)
        terminated = await backend.start_saga(publish_text, "abc", 3)
        await wait_for_report(rolled_back, lambda report: report.waiting_for)
        await terminate_when_waiting(backend, terminated)
        await backend.start_worker(publish_text)  # It replays the saga, and verifies its history.
        await rolled_back.send(proceed_signal, "")
        await wait_for_error(RolledBack, rolled_back)
        assert [entry.name for entry in (await terminated.report()).owed] == ["upload_text"]
        assert (await terminated.recover()).status == "COMPENSATED"
        assert compensated == [(4, 2, 2), (9, 3, 3)]

        await publish_text.start(client, rolled_back.id, "ab", 2)
        with pytest.raises(Conflict, match="repeat_count"):
            await publish_text.start(client, rolled_back.id, "ab", 3)


@pytest.mark.parametrize(
    ("codec", "size", "step_count"),
    [(None, 1_450_000, 2), (MergingCodec(), 1_450_000, 3), (HexCodec(), 950_000, 3)],
    ids=["plain", "base64", "hex"],
)
async def test_large_local_results_and_saga_result_fit_workflow_tasks(
    address, queue, codec, size, step_count
):
    rendered = []

    @step
    async def render_page(index: int) -> str:
        rendered.append(index)
        return "x" * size

    @saga(local=True)
    async def render_book() -> str:
        await pivot()
        return [await render_page(index) for index in range(step_count)][-1]

    async with TemporalBackend(await sagas.connect(address, codec=codec), queue) as backend:
        assert len(await backend.run_saga(render_book)) == size
    assert set(rendered) == set(range(step_count))


async def test_value_that_codec_expands_past_the_limit_is_refused(address, queue):
    client, compensated = await sagas.connect(address, codec=HexCodec()), []
    publish_text = define_upload_saga(compensated)
    async with TemporalBackend(client, queue) as backend:
        with pytest.raises(InvalidValue, match="too large"):
            await backend.start_saga(publish_text, "x" * 1_200_000, 0)
        error = await backend.run_expecting_error(RolledBack, publish_text, "x", 1_200_000)
    assert "too large" in str(error.__cause__)
    assert compensated == [(0, 1, 1_200_000)]


async def test_recovery_reads_value_that_doubles_when_escaped(temporal):
    compensated = []
    handle = await temporal.start_saga(define_upload_saga(compensated), '"', 700_000)
    await terminate_when_waiting(temporal, handle)
    await handle.recover()
    assert compensated == [(700_000, 1, 700_000)]


@pytest.mark.parametrize(("local", "codec"), [(False, None), (True, MergingCodec())])
async def test_external_storage_lifts_the_size_limit(address, queue, tmp_path, local, codec):
    converter, compensated = create_storage_converter(tmp_path, codec), []
    client, text = await sagas.connect(address, data_converter=converter), "x" * 2_200_000
    publish_text = define_upload_saga(compensated).options(local=local)
    async with TemporalBackend(client, queue) as backend:
        rolled_back = await backend.start_saga(publish_text, text, 2)
        await rolled_back.send(proceed_signal, text)
        assert isinstance((await wait_for_error(RolledBack, rolled_back)).__cause__, Declined)
        terminated = await backend.start_saga(publish_text, text, 1)
        await terminate_when_waiting(backend, terminated)
        await terminated.recover()
    assert compensated == [(4_400_000, 2_200_000, 2), (2_200_000, 2_200_000, 1)]


async def test_show_needs_the_storage_driver(address, queue, tmp_path):
    client = await sagas.connect(address, data_converter=create_storage_converter(tmp_path))
    async with TemporalBackend(client, queue) as backend:
        handle = await backend.start_saga(define_upload_saga([]), "x" * 300_000, 1)
        await handle.send(proceed_signal, "")
        await wait_for_error(RolledBack, handle)
    option = "--codec=tests.support.converters:DirectoryDriver"
    without_driver, with_driver = await asyncio.gather(
        run_show(address, handle.id),
        run_show(address, handle.id, option, PAYLOAD_DIRECTORY=str(tmp_path)),
    )
    assert without_driver.returncode == 1
    assert "external storage" in without_driver.stderr
    assert "Traceback" not in without_driver.stderr
    assert "COMPENSATED" in with_driver.stdout, with_driver.stderr


def define_converter_saga(log):
    @activity.defn
    async def register_execution(execution: WorkflowExecution, label: Label) -> WorkflowType:
        return WorkflowType(name=f"{execution.workflow_id} {label.text}")

    @activity.defn
    async def print_label(workflow_type: WorkflowType | None, copies: int) -> Label:
        return Label(f"{workflow_type.name} x{copies}")

    register_step, print_step = step(register_execution), step(print_label)

    @register_step.compensation
    async def unregister_execution(
        result: WorkflowType | None, execution: WorkflowExecution, label: Label
    ) -> None:
        log.append((result.name, execution.workflow_id, label.text))

    @print_step.compensation
    async def discard_label(result: Label | None, workflow_type: WorkflowType, copies: int) -> None:
        log.append((result.text, workflow_type.name, copies))

    @saga
    async def label_execution() -> None:
        workflow_type = await register_step(WorkflowExecution(workflow_id="é"), Label("red"))
        label = await print_step(workflow_type, 2)
        await proceed_signal.wait()
        raise Declined(label.text)

    return label_execution


CONVERTER_SAGA_LOG = [("é red x2", "é red", 2), ("é red", "é", "red")]


@pytest.mark.parametrize("scenario", ["process", "replay", "recovery"])
async def test_external_step_uses_the_data_converter_of_the_client(address, queue, scenario):
    converter, log = DataConverter(payload_converter_class=LabelConverter), []
    client = await sagas.connect(address, data_converter=converter)
    label_execution = define_converter_saga(log)
    backend = ProcessBackend() if scenario == "process" else TemporalBackend(client, queue)
    async with backend:
        handle = await backend.start_saga(label_execution)
        await wait_for_report(handle, lambda report: report.waiting_for)
        if scenario == "recovery":
            await terminate_when_waiting(backend, handle)
            await handle.recover()
        else:
            if scenario == "replay":
                await backend.start_worker(label_execution)
            await handle.send(proceed_signal, "")
            assert str((await wait_for_error(RolledBack, handle)).__cause__) == "é red x2"
    assert log == CONVERTER_SAGA_LOG


@dataclass
class Amount:
    cents: int


class AmountEncoder(AdvancedJSONEncoder):
    def default(self, value):
        return f"{value.cents}c" if isinstance(value, Amount) else super().default(value)


class AmountDecoder(JSONTypeConverter):
    def to_typed_value(self, hint, value):
        return Amount(int(value[:-1])) if hint is Amount else JSONTypeConverter.Unhandled


class AmountConverter(CompositePayloadConverter):
    def __init__(self):
        *others, _ = DefaultPayloadConverter.default_encoding_payload_converters
        json = JSONPlainPayloadConverter(
            encoder=AmountEncoder, custom_type_converters=[AmountDecoder()]
        )
        super().__init__(*others, json)


async def test_custom_json_of_a_dataclass_reaches_activity_and_compensation(address, queue):
    log = []

    @activity.defn
    async def double_amount(amount: Amount, receipt: bytes, note: Any) -> Amount:
        return Amount(amount.cents * 2)

    double_step = step(double_amount)

    @double_step.compensation
    async def halve_amount(
        result: Amount | None, amount: Amount, receipt: bytes, note: Any
    ) -> None:
        log.append((result, amount, receipt, note))

    @saga
    async def double_payment() -> None:
        await double_step(Amount(4), b"\xff", {"tags": [1]})
        await proceed_signal.wait()

    converter = DataConverter(payload_converter_class=AmountConverter)
    client = await sagas.connect(address, data_converter=converter)
    async with TemporalBackend(client, queue) as backend:
        cancelled, terminated = [await backend.start_saga(double_payment) for _ in range(2)]
        await wait_for_report(cancelled, lambda report: report.waiting_for)
        await terminate_when_waiting(backend, terminated)
        await backend.start_worker(double_payment)
        await cancelled.cancel()
        await wait_for_error(RolledBack, cancelled)
        await terminated.recover()
    assert log == [(Amount(8), Amount(4), b"\xff", {"tags": [1]})] * 2


async def test_value_that_the_converter_lacks_is_refused_before_the_step(temporal):
    log = []
    error = await temporal.run_expecting_error(RolledBack, define_converter_saga(log))
    assert isinstance(error.__cause__, StepFailed)
    assert "argument label" in str(error.__cause__)
    assert "data converter cannot serialize" in str(error.__cause__)
    assert log == []


async def test_operator_resolves_protobuf_result_with_its_json(backend):
    @activity.defn
    async def create_type() -> WorkflowType:
        raise OSError("the reply was lost")

    create_step = step(create_type)

    @saga(roll_forward=ONE_ATTEMPT)
    async def name_type() -> str:
        await pivot()
        return (await create_step()).name

    handle = await backend.start_saga(name_type)
    await wait_for_error(Stuck, handle)
    await handle.resolve({"name": "manual"})
    assert await handle.result() == "manual"


async def test_protobuf_argument_of_another_class_is_refused(backend):
    @activity.defn
    async def read_name(workflow_type: WorkflowType) -> str:
        return workflow_type.name

    read_step = step(read_name, read_only=True)

    @saga
    async def read_names() -> None:
        assert await read_step(WorkflowType(name="a")) == "a"
        await read_step(WorkflowExecution())

    error = await backend.run_expecting_error(RolledBack, read_names)
    assert "expected WorkflowType, got WorkflowExecution" in str(error.__cause__)
