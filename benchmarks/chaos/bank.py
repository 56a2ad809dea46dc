"""The bank's tables and postings. Postings are not idempotent: callers must deduplicate them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from sqlalchemy import Boolean, Column, Integer, MetaData, Table, Text, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from benchmarks.chaos.plan import ACCOUNT_COUNT, Leg, Transfer
from sagas import Rejected, barrier

OPENING_BALANCE = 1_000

metadata = MetaData()
barrier.table(metadata)
accounts = Table(
    "accounts",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("balance", Integer, nullable=False),
    Column("frozen", Boolean, nullable=False, default=False),
)
entries = Table(
    "entries",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("transfer", Text, nullable=False, index=True),
    Column("leg", Text, nullable=False),
    Column("reference", Text, nullable=False),
    Column("sign", Integer, nullable=False, comment="1 for a posting, -1 for its reversal"),
    Column("is_manual", Boolean, nullable=False),
)
idempotency_keys = Table("idempotency_keys", metadata, Column("key", Text, primary_key=True))


class Declined(Rejected):
    """The bank rejected a posting."""


@dataclass(frozen=True)
class Ledger:
    """A snapshot of the balances by account id, and of the entry counts by transfer id."""

    balances: dict[int, int]
    postings: dict[str, Counter[Leg]]
    reversals: dict[str, Counter[Leg]]
    write_order: list[str] = field(default_factory=list)
    """The transfer id of each entry that a saga wrote, oldest first."""

    def count_net_postings(self, transfer_id: str) -> dict[Leg, int]:
        """Return the number of postings minus reversals for each leg of `transfer_id`."""
        postings, reversals = self.postings[transfer_id], self.reversals[transfer_id]
        return {leg: postings[leg] - reversals[leg] for leg in Leg}


def get_balance_change(transfer: Transfer, leg: Leg) -> tuple[int, int]:
    """Return the id of the account that `leg` updates, and the amount added to its balance."""
    if leg is Leg.WITHDRAW:
        return transfer.source, -transfer.amount
    return transfer.target, transfer.amount if leg is Leg.DEPOSIT else 0


async def initialize_database(tx: AsyncConnection) -> None:
    """Create the tables and `ACCOUNT_COUNT` accounts, each with `OPENING_BALANCE`."""
    await tx.run_sync(metadata.create_all)
    rows = [{"id": account_id, "balance": OPENING_BALANCE} for account_id in range(ACCOUNT_COUNT)]
    await tx.execute(accounts.insert(), rows)


async def post_leg(tx: AsyncConnection, transfer: Transfer, leg: Leg) -> None:
    """Post `leg` of `transfer`. If this raises `Declined`, `tx` must be rolled back."""
    balance, is_frozen = await _apply_entry(tx, transfer, leg, 1)
    if leg is Leg.WITHDRAW and balance < 0:
        raise Declined("insufficient funds")
    if leg is Leg.DEPOSIT and is_frozen:
        raise Declined("the account is frozen")
    if leg is Leg.CONFIRM and transfer.is_suspicious:
        raise Declined("the transfer is suspicious")


async def reverse_leg(tx: AsyncConnection, transfer: Transfer, leg: Leg) -> None:
    """Reverse `leg`, unless it was posted under another reference than that of `transfer`."""
    is_leg = (entries.c.transfer == transfer.id) & (entries.c.leg == leg.value)
    references = set(await tx.scalars(select(entries.c.reference).where(is_leg)))
    if not references or transfer.reference in references:
        await _apply_entry(tx, transfer, leg, -1)


async def reverse_leg_manually(tx: AsyncConnection, transfer: Transfer, leg: Leg) -> None:
    """Reverse `leg` as an operator would, whatever its reference."""
    await _apply_entry(tx, transfer, leg, -1, is_manual=True)


async def set_frozen_accounts(tx: AsyncConnection, account_ids: list[int]) -> None:
    """Freeze `account_ids` and unfreeze all other accounts.

    Locked rows are skipped, because a suspended worker may hold the lock.
    """
    outdated_ids = select(accounts.c.id).where(accounts.c.frozen != accounts.c.id.in_(account_ids))
    is_unlocked = accounts.c.id.in_(outdated_ids.with_for_update(skip_locked=True))
    await tx.execute(accounts.update().where(is_unlocked).values(frozen=~accounts.c.frozen))


async def count_entries(tx: AsyncConnection, transfer_id: str) -> int:
    return await tx.scalar(select(func.count()).where(entries.c.transfer == transfer_id)) or 0


async def read_ledger(tx: AsyncConnection) -> Ledger:
    balances = {row.id: row.balance for row in await tx.execute(accounts.select())}
    ledger = Ledger(balances, defaultdict(Counter), defaultdict(Counter))
    for row in await tx.execute(entries.select().order_by(entries.c.id)):
        (ledger.postings if row.sign > 0 else ledger.reversals)[row.transfer][Leg(row.leg)] += 1
        if not row.is_manual:
            ledger.write_order.append(row.transfer)
    return ledger


async def _apply_entry(
    tx: AsyncConnection, transfer: Transfer, leg: Leg, sign: int, *, is_manual: bool = False
) -> tuple[int, bool]:
    """Insert an entry and update its account. Return the new balance and the `frozen` flag."""
    account_id, change = get_balance_change(transfer, leg)
    entry = {"transfer": transfer.id, "leg": leg.value, "reference": transfer.reference}
    await tx.execute(entries.insert(), {**entry, "sign": sign, "is_manual": is_manual})
    update = accounts.update().where(accounts.c.id == account_id)
    update = update.values(balance=accounts.c.balance + sign * change)
    row = (await tx.execute(update.returning(accounts.c.balance, accounts.c.frozen))).one()
    return row.balance, row.frozen
