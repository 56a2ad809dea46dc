"""A replay that differs from the history blocks the saga, and a harmless change does not."""

import asyncio
import re
import sys
import types
from contextlib import suppress
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

import sagas
from sagas import RolledBack, Status, Stuck
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report, wait_until
from tests.support.ledger import define_sequence

TEMPLATE = """
from contextlib import suppress
from pydantic import BaseModel
from temporalio import activity
from sagas import Rejected, Retry, Signal, current, pivot, saga, step

class Room(BaseModel):
    number: int
    extras: set[str] = set()
    {fields}

approval = Signal[bool]({signal!r})

@step({step_options})
{decorator}
async def book_room(room: Room{parameters}) -> str:
    await apply_booking(room.number)
    return "booked"

async def cancel_booking(result: str | None, room: Room{parameters}) -> None:
    await remove_booking(room.number)

{compensation}

async def poll_approval() -> None:
    with suppress(TimeoutError):
        await approval.wait(timeout=0.01)

@saga(name="reserve_room", {saga_options})
async def reserve_room() -> None:
    {before_wait}
    is_approved = await approval.wait()
    {after_wait}
    if not is_approved:
        raise Rejected("not approved")
"""
DEFAULTS = {
    "fields": "",
    "signal": "approval",
    "step_options": "",
    "decorator": "",
    "parameters": "",
    "compensation": "book_room.compensation(cancel_booking)",
    "saga_options": "",
    "before_wait": "await book_room(Room(number=7))",
    "after_wait": "",
}
STEP_KINDS = {
    "regular": {},
    "local": {"step_options": "local=True"},
    "external": {"decorator": "@activity.defn"},
}


class Hotel:
    """Loads versions of one saga, which all write to `bookings`."""

    def __init__(self, backend, tmp_path, monkeypatch):
        self.backend, self.bookings = backend, []
        self.cache_size = 10
        self.may_finish_booking = asyncio.Event()
        self.may_finish_booking.set()
        self._directory, self._monkeypatch, self._version_count = tmp_path, monkeypatch, 0
        backend.replay_on_exit = False

    async def deploy_version(self, **changes):
        """Replace the worker by one that has the changed code and an empty workflow cache."""

        async def apply_booking(number):
            if number not in self.bookings:
                self.bookings.append(number)
            await self.may_finish_booking.wait()

        async def remove_booking(number):
            if number in self.bookings:
                self.bookings.remove(number)

        self._version_count += 1
        module = types.ModuleType(f"hotel_{self._version_count}")
        path = Path(self._directory, f"{module.__name__}.py")
        path.write_text(TEMPLATE.format(**DEFAULTS | changes))
        vars(module).update(apply_booking=apply_booking, remove_booking=remove_booking)
        self._monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(path.read_text(), path, "exec"), vars(module))
        await self.backend.start_worker(module.reserve_room, max_cached_workflows=self.cache_size)
        return module

    async def start_waiting_saga(self, **changes):
        module = await self.deploy_version(**changes)
        handle = await self.backend.start_saga(module.reserve_room)
        await wait_for_report(handle, lambda report: report.waiting_for)
        return handle

    async def send_approval(self, handle, is_approved):
        await self.backend.client.get_workflow_handle(handle.id).signal("approval", is_approved)


@pytest.fixture
def hotel(temporal, tmp_path, monkeypatch):
    return Hotel(temporal, tmp_path, monkeypatch)


async def has_fired_timer(backend, handle):
    """Return whether a timer has fired, and the workflow task for it has completed."""
    events = (await backend.fetch_history(handle.id)).events
    has_fired = any(event.HasField("timer_fired_event_attributes") for event in events)
    return has_fired and events[-1].HasField("workflow_properties_modified_event_attributes")


async def wait_until_blocked(handle):
    return (await wait_for_report(handle, Status.BLOCKED)).cause


@pytest.mark.parametrize("kind", STEP_KINDS)
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"before_wait": "await book_room(Room(number=8))"}, "different value for argument room"),
        ({"compensation": "", "saga_options": "policy='off'"}, "has compensation cancel_booking"),
    ],
    ids=["argument", "compensation"],
)
async def test_changed_call_blocks_rollback(hotel, kind, change, reason):
    handle = await hotel.start_waiting_saga(**STEP_KINDS[kind])
    await hotel.deploy_version(**STEP_KINDS[kind] | change)
    await hotel.send_approval(handle, False)
    cause = await wait_until_blocked(handle)
    assert ("call 1, book_room," in cause, reason in cause, hotel.bookings) == (True, True, [7])


async def test_worker_without_cache_verifies_concurrent_sagas_without_timeouts(hotel):
    hotel.cache_size = 0
    module = await hotel.deploy_version()
    handles = [await hotel.backend.start_saga(module.reserve_room) for _ in range(12)]
    for handle in handles:
        await wait_for_report(handle, lambda report: report.waiting_for)
    await asyncio.gather(*(hotel.send_approval(handle, True) for handle in handles))
    for handle in handles:
        await handle.result()
        events = (await hotel.backend.fetch_history(handle.id)).events
        assert not any(
            event.HasField("workflow_task_timed_out_event_attributes") for event in events
        )


async def test_changed_argument_blocks_saga_that_would_complete(hotel):
    handle = await hotel.start_waiting_saga()
    await hotel.deploy_version(before_wait="await book_room(Room(number=8))")
    await hotel.send_approval(handle, True)
    assert "argument room" in str(await wait_for_error(Stuck, handle))


async def test_changed_default_of_existing_field_blocks(hotel):
    handle = await hotel.start_waiting_saga(fields="nights: int = 1")
    await hotel.deploy_version(fields="nights: int = 2")
    await hotel.send_approval(handle, False)
    assert "argument room" in await wait_until_blocked(handle)


async def test_changed_argument_of_call_in_flight_blocks(hotel):
    hotel.may_finish_booking.clear()
    handle = await hotel.backend.start_saga((await hotel.deploy_version()).reserve_room)
    await wait_until(lambda: hotel.bookings)
    await hotel.deploy_version(before_wait="await book_room(Room(number=8))")
    hotel.may_finish_booking.set()
    await hotel.send_approval(handle, False)
    assert ("argument room" in await wait_until_blocked(handle), hotel.bookings) == (True, [7])


# Temporal itself detects only the move that removes a command: the first case.
BOOKING = "await book_room(Room(number=7)); await poll_approval()"
PIVOT_BEFORE_WAIT = {"before_wait": f"{BOOKING}; await pivot()"}
PIVOT_AFTER_WAIT = {"before_wait": BOOKING, "after_wait": "await pivot()"}
PIVOT_BEFORE_STEP = {"before_wait": f"await pivot(); {BOOKING}"}


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (PIVOT_BEFORE_WAIT, PIVOT_AFTER_WAIT, "regular"),
        (PIVOT_AFTER_WAIT, PIVOT_BEFORE_WAIT, "regular"),
        (PIVOT_BEFORE_STEP, PIVOT_AFTER_WAIT, "local"),
        (PIVOT_BEFORE_STEP, PIVOT_BEFORE_WAIT, "local"),
    ],
)
async def test_moved_pivot_blocks_and_compensates_nothing(hotel, old, new, kind):
    handle = await hotel.start_waiting_saga(**STEP_KINDS[kind] | old)
    await wait_until(lambda: has_fired_timer(hotel.backend, handle))
    await hotel.deploy_version(**STEP_KINDS[kind] | new)
    await hotel.send_approval(handle, False)
    assert re.search("the pivot|Nondeterminism", await wait_until_blocked(handle))
    assert hotel.bookings == [7]


@pytest.mark.parametrize("kind", STEP_KINDS)
async def test_harmless_changes_do_not_block(hotel, kind):
    extras = [f"extra {number}" for number in range(30)]
    call = "await book_room(Room(number=7, extras={}))"
    handle = await hotel.start_waiting_saga(**STEP_KINDS[kind], before_wait=call.format(extras))
    await hotel.deploy_version(
        **STEP_KINDS[kind],
        before_wait=call.format(extras[::-1]),
        fields="note: str | None = None",
        parameters=", is_urgent: bool = False",
        saga_options="timeout=9, retry=Retry(attempts=7)",
    )
    await hotel.send_approval(handle, False)
    await wait_for_error(RolledBack, handle)
    assert hotel.bookings == []


@pytest.mark.parametrize("kind", STEP_KINDS)
async def test_history_with_verifications_replays_and_still_detects_later_change(hotel, kind):
    hotel.cache_size = 0
    two_waits = STEP_KINDS[kind] | {
        "after_wait": "await book_room(Room(number=9)); await approval.wait()"
    }
    handle = await hotel.start_waiting_saga(**two_waits)
    await hotel.send_approval(handle, False)
    await wait_for_report(handle, lambda report: report.waiting_for and len(report.steps) == 2)
    await hotel.deploy_version(**two_waits | {"before_wait": "await book_room(Room(number=8))"})
    await hotel.send_approval(handle, False)
    assert "call 1, book_room," in await wait_until_blocked(handle)
    await hotel.deploy_version(**two_waits)
    await wait_for_error(RolledBack, handle, wait_for_repair=True)
    assert hotel.bookings == []


async def test_sequence_without_workflow_cache_needs_no_verification_events(temporal, ledger):
    sequence = define_sequence(*ledger.define_steps("ABC"))
    await temporal.start_worker(sequence, max_cached_workflows=0)
    handle = await temporal.start_saga(sequence)
    await handle.result()
    events = (await temporal.fetch_history(handle.id)).events
    assert (len(events), ledger.remaining_effects) == (5 + 3 * 6, ["A", "B", "C"])


async def test_renamed_signal_blocks_saga_when_no_worker_could_refuse_it(hotel):
    handle = await hotel.start_waiting_saga()
    await hotel.backend.stop_worker()
    await handle.send(sagas.Signal[bool]("approval"), True)
    await hotel.deploy_version(signal="review")
    assert "waits for signal approval in the history, but for review" in await wait_until_blocked(
        handle
    )


class DataOnlyCodec(PayloadCodec):
    """Encodes the data of a payload, and leaves its metadata readable."""

    async def encode(self, payloads):
        return [Payload(metadata=payload.metadata, data=payload.data[::-1]) for payload in payloads]

    decode = encode


async def test_digest_is_not_stored_in_metadata_that_codec_leaves_readable(
    address, queue, tmp_path, monkeypatch
):
    client = await sagas.connect(address, codec=DataOnlyCodec())
    async with TemporalBackend(client, queue) as backend:
        hotel = Hotel(backend, tmp_path, monkeypatch)
        handle = await hotel.start_waiting_saga()
        (result,) = [
            payload
            for event in (await backend.fetch_history(handle.id)).events
            for payload in event.activity_task_completed_event_attributes.result.payloads
        ]
        assert result.metadata["sagas-call"] == b"-"
        await hotel.deploy_version(before_wait="await book_room(Room(number=8))")
        await hotel.send_approval(handle, False)
        assert "argument room" in await wait_until_blocked(handle)


async def test_transaction_that_catches_every_exception_is_blocked(temporal, ledger):
    temporal.replay_on_exit = False
    options = {"workflows": [CatchingWorkflow], "max_cached_workflows": 0}
    await temporal.start_worker(book_item, **options)
    workflow_handle = await temporal.client.start_workflow(
        CatchingWorkflow.run, id=temporal.queue, task_queue=temporal.queue
    )
    handle = sagas.attach(temporal.client, temporal.queue)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await temporal.start_worker(book_item, **options | {"workflows": [ChangedCatchingWorkflow]})
    await workflow_handle.signal("approval", True)
    assert "different value for argument item" in await wait_until_blocked(handle)


@sagas.step
async def book_item(item: int) -> None: ...


@book_item.compensation
async def cancel_item(result: None, item: int) -> None: ...


async def book_items_catching_errors(first_item):
    with suppress(BaseException):
        async with sagas.transaction():
            await book_item(first_item)
            await sagas.Signal[bool]("approval").wait()
            await book_item(3)


@workflow.defn(name="Catching", sandboxed=False)
class CatchingWorkflow:
    @workflow.run
    async def run(self) -> None:
        await book_items_catching_errors(1)


@workflow.defn(name="Catching", sandboxed=False)
class ChangedCatchingWorkflow:
    @workflow.run
    async def run(self) -> None:
        await book_items_catching_errors(2)
