"""A caller gets a result, or the report of a short rollback, without reading the history."""

import asyncio
from dataclasses import dataclass

import pytest
from temporalio.client import Interceptor, OutboundInterceptor, WorkflowHistoryEventFilterType

import sagas
from sagas import Refused, Rejected, RolledBack, Status, StepFailed, saga
from sagas.definitions.report import RepairAction
from sagas.engine.events import IncidentRepaired
from sagas.runtimes.temporal.history import rollback_details
from sagas.runtimes.temporal.history.names import RETRY_TASK_SIGNAL
from sagas.runtimes.temporal.history.schema import REPAIR
from tests.support.backends import TemporalBackend, wait_for_error
from tests.support.ledger import TWO_ATTEMPTS, Declined, define_sequence
from tests.temporal.test_codec import SECRET, XorCodec


@dataclass
class CardDeclined(Rejected):
    card: str


class HistoryReadCounter(Interceptor):
    """Counts the reads of a whole history. Waiting for the close event is not one."""

    count = 0

    def intercept_client(self, next):
        counter = self

        class CountingInterceptor(OutboundInterceptor):
            def fetch_workflow_history_events(self, input):
                counter.count += input.event_filter_type is WorkflowHistoryEventFilterType.ALL_EVENT
                return super().fetch_workflow_history_events(input)

        return CountingInterceptor(next)


@pytest.fixture(autouse=True)
def unlimited_duration(monkeypatch):
    monkeypatch.setattr(rollback_details, "MAX_DURATION_SECONDS", 600)


async def wait_for_rollback(address, saga_id, **options):
    """Return the error of a new client, and how many histories that client read for it."""
    counter = HistoryReadCounter()
    handle = sagas.attach(await sagas.connect(address, interceptors=[counter], **options), saga_id)
    error = await wait_for_error(RolledBack, handle, wait_for_repair=True)
    read_count = counter.count
    assert error.report == await handle.report()
    return error, read_count


@pytest.mark.parametrize("local", [False, True])
async def test_rejection_is_reported_without_reading_history(address, temporal, ledger, local):
    first, second = ledger.define_steps("AB")
    rejected = ledger.define_step("C", before=CardDeclined("1234"))

    @saga(local=local)
    async def place_order() -> None:
        await asyncio.gather(first(), second())
        await rejected()

    handle = await temporal.start_saga(place_order)
    error, read_count = await wait_for_rollback(address, handle.id)

    assert read_count == 0
    assert error.__cause__ == CardDeclined("1234")
    assert error.report.status is Status.COMPENSATED
    assert [step.state for step in error.report.steps] == ["UNDONE", "UNDONE", "REJECTED"]
    assert ledger.remaining_effects == []


async def test_unknown_outcome_is_reported_from_history(address, temporal, ledger):
    failing = ledger.define_step("A", after=OSError("lost"), retry=TWO_ATTEMPTS)
    handle = await temporal.start_saga(define_sequence(failing))
    error, read_count = await wait_for_rollback(address, handle.id)

    assert read_count == 1
    assert isinstance(error.__cause__, StepFailed)
    assert error.report.steps[0].attempts == 2


async def test_large_cause_is_reported_from_history(address, temporal, ledger):
    cause = CardDeclined("x" * 30_000)
    handle = await temporal.start_saga(define_sequence(ledger.define_step("A", before=cause)))
    error, read_count = await wait_for_rollback(address, handle.id)

    assert (read_count, error.__cause__) == (1, cause)


async def test_report_has_operator_retry_of_workflow_task(address, temporal, ledger):
    rejected = ledger.define_step("A", before=Declined())
    resumed = sagas.Signal[None]("resumed")

    @saga
    async def place_order() -> None:
        await resumed.wait()
        await rejected()

    handle = await temporal.start_saga(place_order)
    repair = REPAIR.to_payload(IncidentRepaired(0, "", RepairAction.RETRY, "operator"))
    await temporal.client.get_workflow_handle(handle.id).signal(RETRY_TASK_SIGNAL, repair)
    await handle.send(resumed)
    error, _ = await wait_for_rollback(address, handle.id)

    assert [repair.by for repair in error.report.repairs] == ["operator"]


async def test_codec_covers_report_and_client_without_it_is_refused(address, client, queue, ledger):
    rejected = ledger.define_step("A", before=CardDeclined(SECRET))
    async with TemporalBackend(await sagas.connect(address, codec=XorCodec()), queue) as backend:
        handle = await backend.start_saga(define_sequence(rejected))
        error, read_count = await wait_for_rollback(address, handle.id, codec=XorCodec())

        assert (read_count, error.__cause__) == (0, CardDeclined(SECRET))
        close_event = (await backend.fetch_history(handle.id)).events[-1]
        assert SECRET.encode() not in close_event.SerializeToString()
        with pytest.raises(Refused, match="payload codec"):
            await sagas.attach(client, handle.id).result()


async def test_later_result_reads_history_only_after_compensation(address, temporal, ledger):
    handle = await temporal.start_saga(define_sequence(*ledger.define_steps("AB")))
    await handle.result(timeout=90)
    counter = HistoryReadCounter()
    attached = sagas.attach(await sagas.connect(address, interceptors=[counter]), handle.id)

    await attached.result(wait_for_repair=True)
    assert counter.count == 0
    await handle.compensate()
    await wait_for_error(RolledBack, attached)
    assert ledger.remaining_effects == []
