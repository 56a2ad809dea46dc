"""Remote steps: activities of a worker that does not import `sagas`."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from sagas import Rejected, RolledBack, Signal, current, remote_step, saga
from tests.support.backends import wait_for_report
from tests.support.ledger import FAST_RETRY

proceed_signal = Signal[None]("proceed")


@dataclass
class ChargeRequest:
    card: str
    cents: int


class NoFunds(Rejected): ...


@pytest.fixture
def billing(address, queue):
    """A namespace with a saga whose remote steps run in a `billing_worker` process."""
    queue = f"billing-{queue}"

    @remote_step("Charge", queue, rejects={"InsufficientFunds": NoFunds}, retry=FAST_RETRY)
    async def charge_card(request: ChargeRequest) -> str: ...

    @remote_step("Refund", queue)
    async def refund_charge(idempotency_key: str) -> None: ...

    @remote_step("Balance", queue, read_only=True)
    async def get_balance(prefix: bytes) -> bytes: ...

    @charge_card.undo_with
    async def refund_inline(result: str | None, request: ChargeRequest) -> None:
        await refund_charge(current().key)

    @saga
    async def pay_with_cards(cards: list[str], should_wait: bool = False) -> bytes:
        for card in cards:
            await charge_card(ChargeRequest(card, 100))
        if should_wait:
            await proceed_signal.wait()
        return await get_balance(b"\xff")

    script_path = Path(__file__).with_name("billing_worker.py")
    with subprocess.Popen([sys.executable, script_path, address, queue]) as process:
        yield SimpleNamespace(pay_with_cards=pay_with_cards)
        process.kill()


async def test_remote_steps_complete_map_rejections_and_are_compensated(temporal, billing):
    assert await temporal.run_saga(billing.pay_with_cards, ["good"]) == b"\xff100"

    error = await temporal.run_expecting_error(
        RolledBack, billing.pay_with_cards, ["good", "empty"]
    )
    assert (type(error.__cause__), str(error.__cause__)) == (NoFunds, "no funds")
    assert [step_report.state for step_report in error.report.steps] == ["UNDONE", "REJECTED"]

    error = await temporal.run_expecting_error(RolledBack, billing.pay_with_cards, ["flaky"])
    assert [(step_report.state, step_report.attempts) for step_report in error.report.steps] == [
        ("UNDONE", 2)
    ]
    assert await temporal.run_saga(billing.pay_with_cards, []) == b"\xff100"


async def test_recover_runs_inline_compensations(temporal, billing):
    handle = await temporal.start_saga(billing.pay_with_cards, ["good", "good"], True)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await temporal.client.get_workflow_handle(handle.id).terminate()
    assert [step_report.state for step_report in (await handle.recover()).steps] == [
        "UNDONE",
        "UNDONE",
    ]
    assert await temporal.run_saga(billing.pay_with_cards, []) == b"\xff0"
