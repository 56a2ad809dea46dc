"""`acknowledge`, `when_interrupted="recover"`, and exits that are requested concurrently."""

import asyncio
import uuid
from datetime import UTC, datetime, timedelta

import pytest

import sagas
from sagas import DefinitionError, Failed, Refused, Status, pivot, saga
from sagas.client.start import start_listed_workflow
from sagas.runtimes.temporal.exits import resume, sweep, sweep_schedule
from sagas.runtimes.temporal.history.exit_records import ExitRecord
from sagas.runtimes.temporal.history.names import get_sweep_id
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, define_sequence
from tests.temporal.test_codec import XorCodec
from tests.temporal.test_recovery import (
    define_waiting_saga,
    proceed_signal,
    start_and_terminate_saga,
    terminate_workflow,
    wait_for_listed_statuses,
)
from tests.temporal.test_resume import get_actions


def define_failing_step(ledger):
    return ledger.define_step(
        "A", compensation=OSError(), compensation_options={"retry": ONE_ATTEMPT}
    )


async def test_acknowledge_records_the_operator_once_and_keeps_the_status(backend, ledger):
    steps = define_failing_step(ledger), ledger.define_step("B", before=Declined())
    handle = await backend.start_saga(define_sequence(*steps, when_stuck="fail"))
    assert (await wait_for_error(Failed, handle)).report.needs_person
    await asyncio.gather(*(handle.acknowledge(reason="refunded") for _ in range(3)))
    await handle.acknowledge(reason="again")
    report = (await wait_for_error(Failed, handle)).report
    (repair,) = report.repairs
    assert (repair.action, repair.reason, "@" in repair.by) == ("acknowledge", "refunded", True)
    assert (report.status, report.needs_person) == (Status.COMPENSATION_FAILED, False)


async def test_acknowledge_is_refused_for_an_open_saga(backend, ledger):
    handle = await backend.start_saga(define_waiting_saga(ledger.define_step("A")))
    with pytest.raises(Refused, match="acknowledge requires"):
        await handle.acknowledge()


async def test_acknowledged_saga_is_unlisted_and_keeps_its_id(temporal, ledger):
    order_saga = define_waiting_saga(ledger.define_step("A"))
    handle = await start_and_terminate_saga(temporal, order_saga)
    await temporal.stop_worker()
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED], needs_person=True)
    await handle.acknowledge()
    await wait_for_listed_statuses(temporal, handle, [], needs_person=True)
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED], needs_person=False)
    (listed,) = [item async for item in sagas.find(temporal.client) if item.id == handle.id]
    assert (listed.acknowledged, listed.needs_person) == (True, False)
    for request_exit in (handle.recover, handle.resume):
        with pytest.raises(Refused, match="acknowledged"):
            await request_exit()
    again = await temporal.start_saga(order_saga, id=handle.id, serve=False)
    assert (await again.report()).acknowledged


async def test_acknowledge_applies_to_a_failed_recovery(temporal, ledger):
    order_saga = define_waiting_saga(define_failing_step(ledger), when_stuck="fail")
    handle = await start_and_terminate_saga(temporal, order_saga)
    with pytest.raises(Failed):
        await handle.recover()
    expected = [Status.COMPENSATION_FAILED]
    await wait_for_listed_statuses(temporal, handle, expected, needs_person=True)
    await handle.acknowledge()
    await wait_for_listed_statuses(temporal, handle, [], needs_person=True)
    assert get_actions(await handle.report()) == ["recover", "acknowledge"]


async def test_earlier_runs_of_an_unknown_saga_are_acknowledged_but_not_resumed(temporal):
    handle = sagas.attach(temporal.client, f"""it's "a\\b" {uuid.uuid4()}""")
    for index in range(3):
        options = {"id": handle.id, "task_queue": temporal.queue}
        await start_listed_workflow(temporal.client, "unknown", "unknown", **options)
        if index < 2:
            await terminate_workflow(temporal, handle.id)
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED] * 2, needs_person=True)
    with pytest.raises(Refused, match="would terminate"):
        await handle.resume()
    await handle.acknowledge()
    await wait_for_listed_statuses(temporal, handle, [], needs_person=True)
    assert (await handle.report()).status is Status.PENDING


async def test_codec_covers_the_reasons_and_is_not_needed_to_acknowledge(
    address, client, queue, ledger
):
    async with TemporalBackend(await sagas.connect(address, codec=XorCodec()), queue) as temporal:
        handle = await start_and_terminate_saga(
            temporal, define_waiting_saga(ledger.define_step("A"))
        )
        await temporal.stop_worker()
        await handle.resume(reason="secret")
        await terminate_workflow(temporal, handle.id)
        await sagas.attach(client, handle.id).acknowledge(reason="no codec")
        assert [item.reason for item in (await handle.report()).repairs] == ["secret", "no codec"]


@pytest.mark.parametrize(
    "verbs", [("resume", "recover"), ("acknowledge", "resume"), ("recover", "acknowledge")]
)
async def test_only_one_of_two_concurrent_exits_applies(temporal, ledger, verbs):
    handle = await start_and_terminate_saga(temporal, define_waiting_saga(ledger.define_step("A")))
    await temporal.stop_worker()
    requests = [
        getattr(handle, verb)(**({"wait": False} if verb == "recover" else {})) for verb in verbs
    ]
    results = await asyncio.gather(*requests, return_exceptions=True)
    (applied,) = [
        verb for verb, result in zip(verbs, results, strict=True) if not isinstance(result, Refused)
    ]
    report = await handle.report()
    assert (report.status, get_actions(report)) == {
        "resume": (Status.RUNNING, ["resume"]),
        "recover": (Status.COMPENSATING, ["recover"]),
        "acknowledge": (Status.INTERRUPTED, ["acknowledge"]),
    }[applied]


async def test_interrupted_sagas_finish_without_an_operator(
    address, temporal, ledger, monkeypatch, caplog
):
    monkeypatch.setattr(sweep_schedule, "SWEEP_INTERVAL", timedelta(seconds=1))
    monkeypatch.setattr(sweep, "MAX_AUTOMATIC_EXITS", 1)
    monkeypatch.setattr(resume, "MIN_ORPHAN_TIMEOUT", 0)
    step_a, step_b, step_c = ledger.define_steps("ABC")
    before_pivot = define_waiting_saga(step_a, name="before_pivot", when_interrupted="recover")
    unattended = define_waiting_saga(step_c, name="unattended")

    @saga(when_interrupted="recover")
    async def after_pivot() -> None:
        await pivot(step_b())
        await proceed_signal.wait()

    schedule = temporal.client.get_schedule_handle(get_sweep_id(temporal.queue))
    definitions = before_pivot, after_pivot, unattended
    await temporal.start_worker(*definitions)
    temporal.push_async_callback(schedule.delete)
    other_client = await sagas.connect(address)
    async with sagas.Worker(other_client, *definitions, task_queue=temporal.queue):
        waiting, recovered, resumed, bounded = [
            await start_and_terminate_saga(temporal, definition)
            for definition in (unattended, before_pivot, after_pivot, after_pivot)
        ]
        report = await wait_for_report(recovered, Status.COMPENSATED)
        assert [(item.action, item.by) for item in report.repairs] == [
            ("recover", "when_interrupted")
        ]
        await wait_for_report(bounded, Status.RUNNING)
        await terminate_workflow(temporal, bounded.id)
        await wait_for_report(resumed, Status.RUNNING)
        await resumed.send(proceed_signal)
        await resumed.result()
        await wait_until(lambda: f"{bounded.id!r} needs an operator" in caplog.text)
    assert [(await handle.report()).status for handle in (waiting, bounded)] == ["INTERRUPTED"] * 2
    assert ledger.applied_entries.count("compensate A") == 1
    assert (ledger.remaining_effects, ledger.log.count(">B")) == (["B", "B", "C"], 2)


async def test_sweep_schedule_ends_unless_a_worker_extends_it(temporal, ledger, monkeypatch):
    order_saga = define_waiting_saga(ledger.define_step("A"), when_interrupted="recover")
    schedule = temporal.client.get_schedule_handle(get_sweep_id(temporal.queue))
    with monkeypatch.context() as patch:
        patch.setattr(sweep_schedule, "_LEASE", timedelta(0))
        await temporal.start_worker(order_saga)
    temporal.push_async_callback(schedule.delete)
    assert not (await schedule.describe()).info.next_action_times
    await schedule.pause()

    async def is_paused():
        return (await schedule.describe()).schedule.state.paused

    async def is_extended():
        return (await schedule.describe()).schedule.spec.end_at > datetime.now(UTC)

    await wait_until(is_paused)
    await temporal.start_worker(order_saga)
    await wait_until(is_extended)
    assert await is_paused()


def test_when_interrupted_is_an_option_of_the_decorator_only(ledger):
    with pytest.raises(DefinitionError, match="when_interrupted"):
        define_sequence(when_interrupted="resume")
    with pytest.raises(DefinitionError, match="when_interrupted"):
        define_sequence().options(when_interrupted="recover")


def test_exit_record_keeps_its_stored_format():
    data = (
        '{"repairs":[{"action":"resume","call":null,"name":"place_order","by":"ann@host",'
        '"reason":"fixed","at":"2027-01-08T12:00:00Z"}],"has_lost_task":true}'
    )
    assert ExitRecord.model_validate_json(data).model_dump_json() == data
