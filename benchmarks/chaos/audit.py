"""Check the invariants of the chaos test against the bank's ledger."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from enum import StrEnum
from types import MappingProxyType

from benchmarks.chaos.bank import OPENING_BALANCE, Ledger, get_balance_change
from benchmarks.chaos.plan import Leg, Transfer


class TransferState(StrEnum):
    """The state of a transfer, according to either the ledger or the saga's status."""

    WHOLE = "whole"
    """Every leg is applied exactly once."""
    ABSENT = "absent"
    """No leg is applied: each was either reversed or never posted."""
    UNFINISHED = "unfinished"
    """Neither of the above, or not known."""


@dataclass(frozen=True)
class Violation:
    subject: str
    """A transfer id, `account <id>` or `bank`."""
    message: str


@dataclass(frozen=True)
class AuditResult:
    whole_count: int
    absent_count: int
    listed_count: int
    """Transfers listed as needing an operator. The other two counts exclude them."""
    balance_discrepancy: int
    """The sum of the balances minus the sum of the opening balances."""
    violations: list[Violation]


def audit_ledger(
    transfers: Sequence[Transfer],
    ledger: Ledger,
    saga_states: Mapping[str, TransferState],
    listed_ids: Set[str],
    client_results: Sequence[tuple[str, TransferState]] = (),
    reused_ids: Set[str] = frozenset(),
    completed_run_counts: Mapping[str, int] = MappingProxyType({}),
) -> AuditResult:
    """Compare `ledger` with the states that the sagas reported.

    Args:
        transfers: Every transfer that was started.
        ledger: The balances and entries in the database.
        saga_states: The state that each saga's status implies, by transfer id.
        listed_ids: The ids of the transfers that are listed as needing an operator.
        client_results: The transfer id and state of each `result()` and `cancel()` call.
        reused_ids: The ids of the transfers that were terminated and started a second time.
        completed_run_counts: For the reused ids whose first run may have been resumed, the number
            of runs that completed. Each of those is a transfer of its own.

    Returns:
        The transfer counts and every invariant violation.
    """
    violations = [
        Violation(transfer.id, message)
        for transfer in transfers
        for message in _check_transfer(
            ledger,
            transfer.id,
            saga_states[transfer.id],
            is_listed=transfer.id in listed_ids,
            is_reused=transfer.id in reused_ids,
            completed_run_count=completed_run_counts.get(transfer.id),
        )
    ]
    violations += [
        Violation(
            transfer_id,
            f"client result is {state}, but ledger state is {_format_state(ledger, transfer_id)}",
        )
        for transfer_id, state in client_results
        if state is not TransferState.UNFINISHED
        and not _matches_ledger(state, ledger, transfer_id, completed_run_counts.get(transfer_id))
        and transfer_id not in listed_ids
    ]
    expected_balances, expected_discrepancy = dict.fromkeys(ledger.balances, OPENING_BALANCE), 0
    for transfer in transfers:
        for leg, net_count in ledger.count_net_postings(transfer.id).items():
            account_id, change = get_balance_change(transfer, leg)
            expected_balances[account_id] += net_count * change
            expected_discrepancy += net_count * change if transfer.id in listed_ids else 0
    violations += [
        Violation(
            f"account {account_id}",
            f"balance is {balance}, but its entries sum to {expected_balances[account_id]}",
        )
        for account_id, balance in ledger.balances.items()
        if balance != expected_balances[account_id]
    ]
    discrepancy = sum(ledger.balances.values()) - OPENING_BALANCE * len(ledger.balances)
    if excess := discrepancy - expected_discrepancy:
        violations.append(
            Violation("bank", f"total balance differs by {excess:+}, excluding listed transfers")
        )
    states = [
        _get_ledger_state(ledger, transfer.id)
        for transfer in transfers
        if transfer.id not in listed_ids
    ]
    return AuditResult(
        whole_count=states.count(TransferState.WHOLE),
        absent_count=states.count(TransferState.ABSENT),
        listed_count=len(listed_ids),
        balance_discrepancy=discrepancy,
        violations=violations,
    )


def audit_locks(
    transfers: Sequence[Transfer], write_order: Sequence[str], reused_ids: Set[str] = frozenset()
) -> list[Violation]:
    """Report each transfer that wrote between two writes of another with the same source account.

    Args:
        transfers: The transfers, each of which held the lock of its source account.
        write_order: The transfer id of each ledger entry, oldest first.
        reused_ids: The ids that had two runs. Another transfer may hold the lock between those.

    Returns:
        A violation for each pair of holders that overlapped.
    """
    sources = {transfer.id: transfer.source for transfer in transfers}
    last_indexes = {transfer_id: index for index, transfer_id in enumerate(write_order)}
    holders: defaultdict[int, set[str]] = defaultdict(set)
    violations = []
    for index, transfer_id in enumerate(write_order):
        account_id = sources[transfer_id]
        violations += [
            Violation(transfer_id, f"wrote while {holder} held the lock of account {account_id}")
            for holder in sorted(holders[account_id] - {transfer_id})
        ]
        if index == last_indexes[transfer_id]:
            holders[account_id].discard(transfer_id)
        elif transfer_id not in reused_ids:
            holders[account_id].add(transfer_id)
    return list(dict.fromkeys(violations))


def _check_transfer(
    ledger: Ledger,
    transfer_id: str,
    saga_state: TransferState,
    *,
    is_listed: bool,
    is_reused: bool,
    completed_run_count: int | None,
) -> Iterator[str]:
    """Yield a message for each invariant that the transfer `transfer_id` violates."""
    for leg in Leg:
        posting_count = ledger.postings[transfer_id][leg]
        reversal_count = ledger.reversals[transfer_id][leg]
        if not reversal_count <= posting_count <= (2 if is_reused else 1):
            yield f"leg {leg} was posted {posting_count} times and reversed {reversal_count} times"
    ledger_state = _format_state(ledger, transfer_id)
    if saga_state is TransferState.UNFINISHED:
        if not is_listed:
            yield f"saga is unfinished and not listed; ledger state is {ledger_state}"
    elif is_listed:
        # The first run of a reused id stays listed, whatever the state of the second.
        if not is_reused:
            yield f"saga state is {saga_state}, but it is listed as needing an operator"
    elif not _matches_ledger(saga_state, ledger, transfer_id, completed_run_count):
        yield f"saga state is {saga_state}, but ledger state is {ledger_state}"


def _matches_ledger(
    state: TransferState, ledger: Ledger, transfer_id: str, completed_run_count: int | None
) -> bool:
    """With `completed_run_count`, `state` describes either of two runs of a reused id."""
    net_counts = set(ledger.count_net_postings(transfer_id).values())
    if completed_run_count is None:
        return net_counts == {int(state is TransferState.WHOLE)}
    other_run_count = completed_run_count - (state is TransferState.WHOLE)
    return other_run_count in (0, 1) and net_counts == {completed_run_count}


def _get_ledger_state(ledger: Ledger, transfer_id: str) -> TransferState:
    net_counts = set(ledger.count_net_postings(transfer_id).values())
    if net_counts in ({1}, {2}):
        return TransferState.WHOLE
    return TransferState.ABSENT if net_counts == {0} else TransferState.UNFINISHED


def _format_state(ledger: Ledger, transfer_id: str) -> str:
    """Format the ledger state of `transfer_id`, with the applied legs if it is unfinished."""
    if (state := _get_ledger_state(ledger, transfer_id)) is not TransferState.UNFINISHED:
        return state
    applied_legs = [leg for leg, count in ledger.count_net_postings(transfer_id).items() if count]
    return f"partially applied ({', '.join(applied_legs)})"
