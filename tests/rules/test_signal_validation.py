"""`send` checks a typed signal against the saga that the worker runs."""

import time
import uuid
from dataclasses import dataclass

import pytest
from temporalio import workflow
from temporalio.worker import UnsandboxedWorkflowRunner

import sagas
from sagas import Refused, Signal, saga, transaction
from tests.support.backends import wait_for_report

proceed = Signal[None]("proceed")
approval = Signal[bool]("approval")


def define_waiting_saga(signal):
    @saga
    async def wait_for_signal() -> bool:
        return await signal.wait()

    return wait_for_signal


async def test_typed_signal_with_unknown_name_or_other_type_is_refused(backend):
    handle = await backend.start_saga(define_waiting_saga(approval))
    await wait_for_report(handle, lambda report: report.waiting_for)
    with pytest.raises(Refused, match="no signal 'consent'; its signals are: approval"):
        await handle.send(Signal[bool]("consent"), True)
    with pytest.raises(Refused, match="signal approval"):
        await handle.send(Signal[list[int]]("approval"), [1])
    await handle.send(approval, True)
    assert await handle.result(timeout=30) is True


async def test_signal_that_deploy_renamed_is_refused(temporal):
    temporal.replay_on_exit = False
    handle = await temporal.start_saga(define_waiting_saga(approval))
    await wait_for_report(handle, lambda report: report.waiting_for)
    consent = Signal[bool]("consent")
    await temporal.start_worker(define_waiting_saga(consent))
    with pytest.raises(Refused, match="no signal 'approval'; its signals are: consent"):
        await handle.send(approval, True)
    await handle.send(consent, False)
    assert await handle.result(timeout=30) is False


@dataclass(frozen=True, slots=True)
class Stage:
    signal: Signal[bool]


STAGES = {"review": [Stage(approval)]}
BoolSignal = Signal[bool]


async def wait_for_created_signal():
    return await sagas.Signal[bool]("".join(["appro", "val"])).wait()


async def wait_for_aliased_signal():
    return await BoolSignal("approval").wait()


async def wait_for_contained_signal():
    return await STAGES["review"][0].signal.wait()


async def wait_for_looked_up_signal():
    return await globals()["approval"].wait()


async def wait_for_raw_handler():
    values = []
    workflow.set_signal_handler("approval", lambda value: values.append(value))
    await workflow.wait_condition(lambda: bool(values))
    return values[0]


async def send_before_wait(backend, wait_for_approval):
    @saga
    async def wait_later() -> bool:
        await proceed.wait()
        return await wait_for_approval()

    handle = await backend.start_saga(wait_later)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await handle.send(approval, True)
    await handle.send(proceed)
    return await handle.result(timeout=30)


@pytest.mark.parametrize(
    "wait_for_approval",
    [
        wait_for_created_signal,
        wait_for_aliased_signal,
        wait_for_contained_signal,
        wait_for_looked_up_signal,
    ],
)
async def test_signal_that_saga_obtains_later_is_accepted(backend, wait_for_approval):
    assert await send_before_wait(backend, wait_for_approval) is True


async def test_signal_for_later_raw_handler_is_accepted(temporal):
    assert await send_before_wait(temporal, wait_for_raw_handler) is True


@workflow.defn
class TwoTransactions:
    @workflow.run
    async def run(self) -> bool:
        async with transaction():
            await proceed.wait()
        async with transaction():
            return await approval.wait()


async def test_signal_for_later_transaction_is_accepted(temporal, ledger):
    await temporal.start_worker(
        ledger.define_step("A"),
        workflows=[TwoTransactions],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    workflow_handle = await temporal.client.start_workflow(
        TwoTransactions.run, id=str(uuid.uuid4()), task_queue=temporal.queue
    )
    handle = sagas.attach(temporal.client, workflow_handle.id)
    await handle.send(approval, True)
    await handle.send(proceed)
    assert await workflow_handle.result() is True


@pytest.mark.parametrize("has_started", [False, True])
async def test_send_without_worker_succeeds_within_three_seconds(temporal, has_started):
    waiting_saga = define_waiting_saga(approval)
    handle = await temporal.start_saga(waiting_saga, serve=has_started)
    if has_started:
        await wait_for_report(handle, lambda report: report.waiting_for)
        await temporal.stop_worker()
    started_at = time.monotonic()
    await handle.send(approval, True)
    assert time.monotonic() - started_at < 2.9
    await temporal.start_worker(waiting_saga)
    assert await handle.result(timeout=30) is True
