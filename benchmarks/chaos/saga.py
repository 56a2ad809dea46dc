"""The transfer saga, written with this library."""

from collections.abc import Set
from typing import Any

from temporalio import workflow

from benchmarks.chaos import bank
from benchmarks.chaos.plan import (
    MAX_ATTEMPTS,
    STEP_TIMEOUT,
    Leg,
    Mode,
    Transfer,
    get_compensation_name,
    get_withdrawal_argument,
)
from benchmarks.chaos.transport import transport
from sagas import Retry, Saga, acquire_lock, barrier, continue_as_new, current, pivot, saga, step
from sagas.definitions.retry import remove_limits

HEARTBEAT_TIMEOUT = 8.0
# A holder that needs an operator keeps its lock until the repairs, so a waiter must give up.
_LOCK_TIMEOUT = 30.0


async def _post_leg(transfer: Transfer, leg: Leg) -> None:
    await transport.get().send_request(
        transfer,
        leg,
        current().attempt,
        lambda tx: barrier.once(tx, lambda: bank.post_leg(tx, transfer, leg)),
    )


async def _reverse_leg(transfer: Transfer, leg: Leg) -> None:
    await transport.get().send_request(
        transfer,
        get_compensation_name(leg),
        current().attempt,
        lambda tx: barrier.undo(tx, lambda: bank.reverse_leg(tx, transfer, leg)),
    )


# Each step has the name of its leg, because the repair code maps step names in a report to legs.
@step(name=Leg.WITHDRAW.value, heartbeat_timeout=HEARTBEAT_TIMEOUT)
async def withdraw_funds(transfer: Transfer) -> None:
    await _post_leg(transfer, Leg.WITHDRAW)


@withdraw_funds.compensation
async def reverse_withdrawal(_: None, transfer: Transfer) -> None:
    await _reverse_leg(transfer, Leg.WITHDRAW)


@step(name=Leg.DEPOSIT.value, heartbeat_timeout=HEARTBEAT_TIMEOUT)
async def deposit_funds(transfer: Transfer) -> None:
    await _post_leg(transfer, Leg.DEPOSIT)


@deposit_funds.compensation
async def reverse_deposit(_: None, transfer: Transfer) -> None:
    await _reverse_leg(transfer, Leg.DEPOSIT)


@step(name=Leg.CONFIRM.value, heartbeat_timeout=HEARTBEAT_TIMEOUT)
async def confirm_transfer(transfer: Transfer) -> None:
    await _post_leg(transfer, Leg.CONFIRM)


@step(name=Leg.NOTIFY.value, heartbeat_timeout=HEARTBEAT_TIMEOUT)
async def notify_recipient(transfer: Transfer) -> None:
    await _post_leg(transfer, Leg.NOTIFY)


# No history can show the argument of a local step whose workflow task the deploy interrupts. In a
# saga body, the `local` keyword would make every lost workflow task count as hiding local steps.
_withdraw_as_activity = withdraw_funds.options(local=False)


async def _withdraw_funds(transfer: Transfer) -> None:
    withdraw = _withdraw_as_activity if transfer.is_changed_by_deploy else withdraw_funds
    await withdraw(get_withdrawal_argument(transfer))


async def _commit_transfer(transfer: Transfer) -> None:
    await pivot(confirm_transfer(transfer))
    await notify_recipient(transfer)


def _get_child_id(transfer: Transfer, leg: Leg) -> str:
    # The second start of a reused id is another transfer, so it must not attach to these children.
    return f"{transfer.id}/{leg}/{workflow.info().original_execution_run_id}"


def define_transfer_saga(modes: Set[Mode]) -> Saga[[Transfer], None]:
    """Return the saga with the options and the structure that `modes` select."""
    retry = Retry(MAX_ATTEMPTS, base=0.25, cap=2)
    options: dict[str, Any] = {
        "timeout": STEP_TIMEOUT,
        "retry": retry,
        "compensation_retry": remove_limits(retry),
        "local": Mode.LOCAL in modes,
        "when_interrupted": "recover" if Mode.AUTO_RECOVER in modes else "wait",
    }

    @saga(**options)
    async def transfer_funds(transfer: Transfer) -> None:
        await _withdraw_funds(transfer)
        await deposit_funds(transfer)
        await _commit_transfer(transfer)

    @saga(**options)
    async def debit_account(transfer: Transfer) -> None:
        await _withdraw_funds(transfer)

    @saga(**options)
    async def credit_account(transfer: Transfer) -> None:
        await deposit_funds(transfer)

    @saga(**options)
    async def transfer_with_children(transfer: Transfer, is_withdrawn: bool = False) -> None:
        if not is_withdrawn:
            await acquire_lock(f"account:{transfer.source}", timeout=_LOCK_TIMEOUT)
            await debit_account.run_child(_get_child_id(transfer, Leg.WITHDRAW), transfer)
            await continue_as_new(transfer, is_withdrawn=True)
        await credit_account.run_child(_get_child_id(transfer, Leg.DEPOSIT), transfer)
        await _commit_transfer(transfer)

    return transfer_with_children if Mode.COMPOSED in modes else transfer_funds
