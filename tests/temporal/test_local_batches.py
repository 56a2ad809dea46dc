"""Local steps that share a local activity: sequences, fan-outs and compensations."""

import asyncio
import json
from dataclasses import dataclass, replace
from datetime import timedelta

import pytest
from temporalio import activity, worker
from temporalio.api.common.v1 import Payload
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import PayloadCodec, WithSerializationContext
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

import sagas
from sagas import Retry, RolledBack, Signal, Status, Stuck, current, now, saga, step
from sagas.runtimes.temporal.local_batches import executor, instance
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report, wait_until
from tests.support.converters import MergingCodec, create_storage_converter
from tests.support.ledger import ONE_ATTEMPT, Declined, block_forever, define_sequence
from tests.temporal.test_local_steps import fetch_regular_activity_names
from tests.temporal.test_lost_tasks import lose_workflow_task
from tests.temporal.test_recovery import terminate_workflow

proceed_signal = Signal[None]("proceed")


@pytest.fixture
def unlimited_batches(monkeypatch):
    """Keep a pause of the machine from ending a batch."""
    monkeypatch.setattr(instance, "_TASK_TIMEOUT_FRACTION", 100)
    monkeypatch.setattr(executor, "_DEADLOCK_SECONDS", 100)


async def fetch_batches(temporal, handle):
    """Return the names of the steps in each local activity marker, read as plain JSON."""
    batches = []
    for event in (await temporal.fetch_history(handle.id)).events:
        details = event.marker_recorded_event_attributes.details
        if "result" in details and b'"record"' in (data := details["result"].payloads[0].data):
            value = json.loads(data)
            steps = value.get("steps", [value])
            batches.append([step["record"]["events"][-1]["called"]["name"] for step in steps])
    return batches


async def start_with_task_timeout(temporal, order_saga, seconds):
    await temporal.start_worker(order_saga)
    await temporal.client.start_workflow(
        order_saga.name,
        id=temporal.queue,
        task_queue=temporal.queue,
        task_timeout=timedelta(seconds=seconds),
    )
    temporal.push_async_callback(temporal.replay_history, order_saga, temporal.queue)
    return order_saga.handle(temporal.client, temporal.queue)


def define_fan_out(*steps):
    @saga(local=True)
    async def run_fan_out() -> list[str]:
        return await asyncio.gather(*(next_step() for next_step in steps))

    return run_fan_out


@pytest.mark.usefixtures("unlimited_batches")
async def test_one_marker_names_each_step_of_a_sequence_and_a_fan_out(temporal, ledger):
    step_a, step_b, step_c, step_d = ledger.define_steps("ABCD")

    @saga(local=True)
    async def place_order() -> list[str]:
        first = [await step_a(), await step_b()]
        return [*first, *await asyncio.gather(step_c(1), step_c(2)), await step_d()]

    handle = await temporal.start_saga(place_order)
    assert await handle.result() == [f"{name} result" for name in "ABCCD"]
    assert await fetch_batches(temporal, handle) == [list("ABCCD")]
    steps = (await handle.report(include_values=True)).steps
    assert [(step.name, step.state, step.result) for step in steps] == [
        (name, "DONE", f"{name} result") for name in "ABCCD"
    ]
    assert [step.key for step in steps] == [context.key for context in ledger.contexts]
    assert len(ledger.effects) == 5


@dataclass(frozen=True)
class CustomRunner(SandboxedWorkflowRunner): ...


@pytest.mark.parametrize(
    "options",
    [
        {"max_cached_workflows": 0},
        {"workflow_runner": worker.UnsandboxedWorkflowRunner()},
        {"workflow_runner": CustomRunner()},
        {"debug_mode": True},
    ],
    ids=["uncached", "unsandboxed", "subclassed", "debugging"],
)
async def test_clock_after_a_batch_is_the_same_in_a_replay(temporal, ledger, options):
    step_a, step_b = ledger.define_steps("AB")
    received = []

    @step
    async def book_room(microsecond: int) -> None:
        received.append(microsecond)

    @book_room.compensation
    async def cancel_room(result: None, microsecond: int) -> None:
        received.append(microsecond)

    @saga(local=True)
    async def place_order() -> None:
        await step_a()
        await asyncio.gather(step_b(1), step_b(2))
        await book_room(now().microsecond)
        await proceed_signal.wait()
        raise Declined("no")

    await temporal.start_worker(place_order, **options)
    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await temporal.start_worker(place_order, max_cached_workflows=0)
    await handle.send(proceed_signal)
    await wait_for_error(RolledBack, handle)
    assert len(received) >= 2 and len(set(received)) == 1
    assert ledger.remaining_effects == []


async def test_each_step_has_its_own_info_and_interceptors(temporal):
    intercepted = []

    class Inbound(worker.ActivityInboundInterceptor):
        async def execute_activity(self, input):
            self.name = activity.info().activity_type
            result = await self.next.execute_activity(input)
            intercepted.append((self.name, input.fn.__name__))
            return result

    class Interceptor(worker.Interceptor):
        def intercept_activity(self, next):
            return Inbound(next)

    def describe_attempt():
        logged_type = activity.logger.process("", {})[1]["extra"]["temporal_activity"]
        return [current().step, activity.info().activity_type, logged_type["activity_type"]]

    @step
    async def first_step() -> list[str]:
        await asyncio.sleep(0)
        return describe_attempt()

    @step
    def second_step() -> list[str]:
        return describe_attempt()

    @saga(local=True, policy="off")
    async def place_order() -> list[list[str]]:
        return [*await asyncio.gather(first_step(), second_step()), await second_step()]

    await temporal.start_worker(place_order, interceptors=[Interceptor()])
    names = ["first_step", "second_step", "second_step"]
    assert await temporal.run_saga(place_order) == [[name] * 3 for name in names]
    assert sorted(pair for pair in intercepted if "." not in pair[0]) == [(n, n) for n in names]


async def test_parallel_steps_overlap_up_to_the_limit_of_the_worker(temporal, ledger):
    barrier, running, peaks = asyncio.Barrier(3), [], []

    async def wait_for_others():
        running.append(1)
        peaks.append(len(running))
        await barrier.wait()
        running.pop()

    order_saga = define_fan_out(*[ledger.define_step("A", before=wait_for_others)] * 9)
    await temporal.start_worker(order_saga, max_concurrent_local_activities=3)
    handle = await temporal.start_saga(order_saga)
    await handle.result()
    assert (max(peaks), len(ledger.effects)) == (3, 9)
    assert await fetch_regular_activity_names(temporal, handle) == []


async def test_only_the_failed_steps_of_a_fan_out_are_retried(temporal, ledger):
    order_saga = define_fan_out(
        ledger.define_step("A"),
        ledger.define_step("B", before=[OSError()]),
        ledger.define_step("C", before=[block_forever], timeout=1, retry=Retry(base=0.01)),
    )
    handle = await temporal.start_saga(order_saga)
    assert await handle.result() == ["A result", "B result", "C result"]
    assert set(await fetch_regular_activity_names(temporal, handle)) == {"B", "C"}
    assert [len(set(ledger.get_keys(name))) for name in "ABC"] == [1, 1, 1]
    assert ledger.log.count(">A") == 1


@pytest.mark.parametrize(("step_count", "regular_count"), [(3, 3), (20, 1)])
async def test_rejected_fan_out_is_compensated(temporal, ledger, step_count, regular_count):
    rejected_step = ledger.define_step("R", before=Declined("no"))
    order_saga = define_fan_out(*[ledger.define_step("A")] * step_count, rejected_step)
    error = await temporal.run_expecting_error(RolledBack, order_saga)
    assert ledger.remaining_effects == []
    assert ledger.compensation_results == {"A": "A result"}
    assert [step.state for step in error.report.steps] == ["UNDONE"] * step_count + ["REJECTED"]
    names = await fetch_regular_activity_names(temporal, error.report)
    assert names == ["compensate A"] * regular_count


async def test_failing_compensation_does_not_hold_up_those_of_its_fan_out(temporal, ledger):
    release_event = asyncio.Event()
    slow_step = ledger.define_step("A", compensation=[release_event.wait])
    order_saga = define_fan_out(*[slow_step] * 8, ledger.define_step("R", before=Declined("no")))
    handle = await temporal.start_saga(order_saga)
    await ledger.wait_for_entry("compensate A", times=7)
    release_event.set()
    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []


async def test_fan_out_with_a_regular_step_is_regular(temporal, ledger):
    steps = ledger.define_step("A"), ledger.define_step("B", local=False), ledger.define_step("C")
    handle = await temporal.start_saga(define_fan_out(*steps))
    await handle.result()
    assert sorted(await fetch_regular_activity_names(temporal, handle)) == ["A", "B", "C"]


@pytest.mark.parametrize("should_reject", [False, True])
async def test_fan_out_whose_results_exceed_a_payload_loses_no_effect(temporal, should_reject):
    effects = {}

    @step(retry=ONE_ATTEMPT, settle=0)
    async def render_page(index: int) -> str:
        if should_reject and index == 11:
            raise Declined("no")
        effects[current().key] = index
        return str(index % 10) * 400_000

    @render_page.compensation
    async def delete_page(result: str | None, index: int) -> None:
        effects.pop(current().key, None)

    @saga(local=True)
    async def render_book() -> str:
        return "".join(page[-1] for page in await asyncio.gather(*map(render_page, range(12))))

    handle = await temporal.start_saga(render_book)
    if should_reject:
        await wait_for_error(RolledBack, handle)
        assert effects == {}
    else:
        assert await handle.result() == "012345678901"
        assert sorted(effects.values()) == list(range(12))


async def test_slow_step_after_fast_ones_runs_once_across_a_signal(temporal, ledger):
    release_event = asyncio.Event()
    step_a, step_c = ledger.define_steps("AC")
    step_b = ledger.define_step("B", before=release_event.wait, timeout=100)

    @saga(local=True)
    async def place_order() -> None:
        await step_a()
        await step_b()
        await proceed_signal.wait()
        await step_c()

    handle = await start_with_task_timeout(temporal, place_order, 5)
    await ledger.wait_for_entry(">B")
    await temporal.client.get_workflow_handle(handle.id).signal(proceed_signal.name)
    await wait_for_report(handle, lambda report: report.steps)
    release_event.set()
    await handle.result()
    history = (await handle.fetch_snapshot()).latest
    assert ledger.applied_entries == ["A", "B", "C"] or history.lost_task_event_id
    assert ledger.remaining_effects == ["A", "B", "C"]


@pytest.mark.usefixtures("unlimited_batches")
async def test_signal_during_a_batch_repeats_it_under_the_same_keys(temporal, ledger):
    """Only a pause of the worker lets a batch outlast its workflow task."""
    step_a, step_c = ledger.define_steps("AC")
    step_b = ledger.define_step("B", before=[block_forever])

    @saga(local=True)
    async def place_order() -> None:
        await step_a()
        await step_b()
        await proceed_signal.wait()
        await step_c()

    handle = await start_with_task_timeout(temporal, place_order, 3)
    await ledger.wait_for_entry(">B")
    await temporal.client.get_workflow_handle(handle.id).signal(proceed_signal.name)
    await handle.result()
    assert ledger.remaining_effects == ["A", "B", "C"]
    assert ledger.log.count(">A") >= 2


@pytest.mark.usefixtures("unlimited_batches")
@pytest.mark.parametrize("order", ["ACB", "AB", "ABCC"])
async def test_deploy_that_changes_the_steps_of_a_batch_blocks_the_saga(temporal, ledger, order):
    steps = dict(zip("ABC", ledger.define_steps("ABC"), strict=True))

    def define_saga(names):
        sequence = [steps[name] for name in names]

        @saga(local=True)
        async def place_order() -> None:
            for next_step in sequence:
                await next_step()
            await proceed_signal.wait()

        return place_order

    handle = await temporal.start_saga(define_saga("ABC"))
    await wait_for_report(handle, lambda report: report.waiting_for)
    await temporal.start_worker(define_saga(order), *steps.values())
    await temporal.client.get_workflow_handle(handle.id).signal(proceed_signal.name)
    await wait_for_report(handle, Status.BLOCKED)
    assert ledger.remaining_effects == ["A", "B", "C"]


async def test_deadlock_after_a_local_step_blocks_the_saga(temporal, ledger):
    step_a, flags = ledger.define_step("A"), []

    @saga(local=True)
    async def place_order() -> None:
        await step_a()
        while not flags:
            pass

    temporal.replay_on_exit = False
    handle = await temporal.start_saga(place_order)
    try:
        report = await wait_for_report(handle, Status.BLOCKED)
    finally:
        flags.append(True)
    assert "deadlock" in str(report.cause).lower()


async def test_local_compensations_follow_the_order_and_are_retried(temporal, ledger):
    order_saga = define_sequence(
        ledger.define_step("A"),
        ledger.define_step("B", compensation=[OSError()]),
        *ledger.define_steps("CD"),
        ledger.define_step("E", compensation_options={"heartbeat_timeout": 20}),
        ledger.define_step("F"),
        ledger.define_step("R", before=Declined("no")),
        local=True,
    )
    error = await temporal.run_expecting_error(RolledBack, order_saga)
    assert ledger.applied_entries[-6:] == [f"compensate {name}" for name in "FEDCBA"]
    names = await fetch_regular_activity_names(temporal, error.report)
    assert names == ["compensate F", "compensate E", "compensate B"]
    assert [step.state for step in error.report.steps] == ["UNDONE"] * 6 + ["REJECTED"]


async def test_rejected_local_compensation_is_repaired(temporal, ledger):
    order_saga = define_sequence(
        ledger.define_step("A", compensation=[Declined("not now")]),
        ledger.define_step("B"),
        ledger.define_step("R", before=Declined("no")),
        local=True,
    )
    handle = await temporal.start_saga(order_saga)
    await wait_for_error(Stuck, handle)
    assert ledger.remaining_effects == ["A"]
    await handle.retry()
    await wait_for_error(RolledBack, handle, wait_for_repair=True)
    assert ledger.remaining_effects == []


async def test_saga_terminated_in_a_local_compensation_is_recovered(temporal, ledger):
    order_saga = define_sequence(
        ledger.define_step("A", compensation=[block_forever]),
        *ledger.define_steps("BC"),
        ledger.define_step("R", before=Declined("no")),
        local=True,
    )
    handle = await temporal.start_saga(order_saga)
    await ledger.wait_for_entry(">compensate A")
    await terminate_workflow(temporal, handle.id)
    await handle.recover()
    assert ledger.remaining_effects == []
    assert ledger.compensation_results == {name: f"{name} result" for name in "ABC"}


async def test_terminated_saga_is_recovered_from_its_batch(temporal, ledger):
    step_a, step_b, step_c = ledger.define_steps("ABC")

    @saga(local=True)
    async def place_order() -> None:
        await step_a()
        await asyncio.gather(step_b(1), step_b(2))
        await step_c()
        await proceed_signal.wait()

    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await terminate_workflow(temporal, handle.id)
    await handle.recover()
    await wait_until(lambda: not ledger.effects)
    assert ledger.applied_entries[-4:] == [f"compensate {name}" for name in "CBBA"]
    assert ledger.compensation_results == {name: f"{name} result" for name in "ABC"}


class ActivityKeyCodec(PayloadCodec, WithSerializationContext):
    """Decodes a payload only in the context of the activity type that it was encoded for."""

    def __init__(self, key=b""):
        self._key = key

    def with_context(self, context):
        return ActivityKeyCodec(getattr(context, "activity_type", "").encode())

    async def encode(self, payloads):
        metadata = {"encoding": b"binary/keyed", "key": self._key}
        return [Payload(metadata=metadata, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        assert {payload.metadata["key"] for payload in payloads} <= {self._key}
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


@pytest.mark.parametrize("variant", ["keyed", "merging", "storage"])
async def test_batch_passes_through_codec_and_storage(address, queue, ledger, tmp_path, variant):
    converter = {
        "keyed": replace(pydantic_data_converter, payload_codec=ActivityKeyCodec()),
        "merging": replace(pydantic_data_converter, payload_codec=MergingCodec()),
        "storage": create_storage_converter(tmp_path),
    }[variant]
    step_a, step_b, step_c = ledger.define_steps("ABC")

    @saga(local=True)
    async def place_order() -> None:
        await step_a()
        await asyncio.gather(*map(step_b, range(5)))
        await step_c()
        raise Declined("no")

    client = await sagas.connect(address, data_converter=converter)
    async with TemporalBackend(client, queue) as backend:
        handle = await backend.start_saga(place_order)
        await wait_for_error(RolledBack, handle)
        steps = (await handle.report(include_values=True)).steps
        history = await backend.fetch_history(handle.id)
    assert [step.result for step in steps] == [f"{name} result" for name in "ABBBBBC"]
    assert ledger.remaining_effects == []
    is_readable = any(b"B result" in event.SerializeToString() for event in history.events)
    assert variant != "keyed" or not is_readable


@pytest.mark.parametrize("shape", ["fan-out", "dropped step", "mixed"])
async def test_rejection_after_a_lost_task_is_not_a_clean_rollback(temporal, ledger, shape):
    """The lost task may have applied the step that its retry is refused."""
    step_a, regular_step = ledger.define_step("A"), ledger.define_step("X", local=False)
    rejected_step = ledger.define_step("R", before=Declined("no"))

    async def call_later():
        for _ in range(3):
            await asyncio.sleep(0)
        await regular_step()

    @saga(local=True)
    async def place_order() -> None:
        if shape == "dropped step":
            task = asyncio.create_task(regular_step())
            for _ in range(5):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            await step_a()
        else:
            await asyncio.gather(rejected_step(), call_later() if shape == "mixed" else step_a())
        await rejected_step()

    handle = await temporal.start_saga(place_order, serve=False)
    await lose_workflow_task(temporal)
    await temporal.start_worker(place_order)
    if shape == "dropped step":
        await wait_for_error(RolledBack, handle)
        assert (await fetch_regular_activity_names(temporal, handle))[0] == "A"
    else:
        await wait_for_error(Stuck, handle)


async def test_cancel_after_a_lost_task_repeats_a_fan_out_and_compensates_it(temporal, ledger):
    step_a, step_b, step_c = ledger.define_steps("ABC")

    @saga(local=True)
    async def place_order() -> None:
        await asyncio.gather(*map(step_a, range(6)))
        await step_b()
        await asyncio.gather(step_c(1), step_c(2))

    handle = await temporal.start_saga(place_order, serve=False)
    await lose_workflow_task(temporal)
    await temporal.client.get_workflow_handle(handle.id).cancel()
    await temporal.start_worker(place_order)
    await wait_for_error(RolledBack, handle)
    assert [ledger.log.count(name) >= 1 for name in "ABC"] == [True] * 3
    assert ledger.remaining_effects == []
