"""With an encrypting payload codec, no history contains a plaintext value."""

import asyncio
from dataclasses import dataclass

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

import sagas
from sagas import Refused, Rejected, Report, RolledBack, Signal, Stuck, pivot, saga, step
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report
from tests.support.ledger import TWO_ATTEMPTS

SECRET = "4111-1111-secret"
note_signal = Signal[str]("note")


class XorCodec(PayloadCodec):
    async def encode(self, payloads):
        metadata = {"encoding": b"binary/xor"}
        return [
            Payload(metadata=metadata, data=xor_bytes(payload.SerializeToString()))
            for payload in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(xor_bytes(payload.data)) for payload in payloads]


def xor_bytes(data):
    return bytes(byte ^ 0x5A for byte in data)


@dataclass
class Declined(Rejected):
    card: str


@step
async def authorize_card(card: str) -> str:
    return card


@authorize_card.compensation(retry=TWO_ATTEMPTS)
async def void_authorization(result: str | None, card: str) -> None:
    if card.endswith("stuck"):
        raise OSError(f"cannot release {card}")


@step(read_only=True)
async def verify_card(card: str) -> None:
    raise Declined(card)


@step
async def notify_operator(report: Report) -> None: ...


@saga(dead_letter=notify_operator)
async def pay_with_card(card: str) -> None:
    await authorize_card(card)
    await note_signal.wait()
    if card.endswith("blocked"):
        await pivot()
        raise KeyError(card)
    await verify_card(card)


@pytest.mark.parametrize("local", [False, True])
async def test_codec_keeps_plaintext_out_of_history_through_rollback_repair_and_recovery(
    address, client, queue, local
):
    async with TemporalBackend(await sagas.connect(address, codec=XorCodec()), queue) as backend:
        backend.replay_on_exit = False
        configured_saga = pay_with_card.options(local=local)
        scenarios = ("", "stuck", "blocked", "terminated")
        handles = [
            await backend.start_saga(configured_saga, SECRET + scenario) for scenario in scenarios
        ]
        rolled_back_handle, stuck_handle, blocked_handle, terminated_handle = handles
        for handle in handles[:3]:
            await handle.send(note_signal, SECRET)
        assert (await wait_for_error(RolledBack, rolled_back_handle)).__cause__ == Declined(SECRET)
        await asyncio.gather(
            wait_for_error(Stuck, stuck_handle), wait_for_report(blocked_handle, "BLOCKED")
        )
        assert SECRET in (await blocked_handle.report()).cause
        await stuck_handle.resolve(reason=SECRET)
        await wait_for_error(RolledBack, stuck_handle)
        await wait_for_report(terminated_handle, lambda report: report.waiting_for)
        for handle in (terminated_handle, blocked_handle):
            await client.get_workflow_handle(handle.id).terminate()
        await terminated_handle.recover()

        recovery_id = (await terminated_handle.fetch_snapshot()).latest.workflow_id
        for workflow_id in [*(handle.id for handle in handles), recovery_id]:
            history_bytes = b"".join(
                event.SerializeToString()
                for event in (await backend.fetch_history(workflow_id)).events
            )
            assert SECRET.encode() not in history_bytes
        with pytest.raises(Refused, match="payload codec"):
            await sagas.attach(client, rolled_back_handle.id).report()
