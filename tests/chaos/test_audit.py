"""Test the chaos audit on consistent and inconsistent ledgers."""

from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from benchmarks.chaos.audit import TransferState, audit_ledger, audit_locks
from benchmarks.chaos.bank import OPENING_BALANCE, Ledger, get_balance_change
from benchmarks.chaos.plan import Leg, Transfer, generate_plan

WITHDRAW, DEPOSIT, CONFIRM, NOTIFY = ALL_LEGS = list(Leg)
WHOLE, ABSENT, UNFINISHED = TransferState
TRANSFER = Transfer("t", source=0, target=1, amount=10, is_suspicious=False, request_faults={})


def audit_transfer(
    saga_state,
    postings,
    reversals=(),
    *,
    is_listed=False,
    is_reused=False,
    client_results=(),
    balance_offset=0,
    completed_run_count=None,
):
    """Audit a ledger with `postings` and `reversals` of `TRANSFER`, and join the messages.

    `balance_offset` is added to the source account without a ledger entry.
    """
    balances = {0: OPENING_BALANCE + balance_offset, 1: OPENING_BALANCE}
    for legs, sign in [(postings, 1), (reversals, -1)]:
        for leg in legs:
            account_id, change = get_balance_change(TRANSFER, leg)
            balances[account_id] += sign * change
    ledger = Ledger(
        balances,
        defaultdict(Counter, t=Counter(postings)),
        defaultdict(Counter, t=Counter(reversals)),
    )
    listed_ids = {"t"} if is_listed else set()
    result = audit_ledger(
        [TRANSFER],
        ledger,
        {"t": saga_state},
        listed_ids,
        client_results,
        {"t"} if is_reused else set(),
        {} if completed_run_count is None else {"t": completed_run_count},
    )
    return "; ".join(violation.message for violation in result.violations)


def test_audit_accepts_completed_compensated_and_listed_transfers():
    assert not audit_transfer(WHOLE, ALL_LEGS, client_results=[("t", WHOLE)])
    assert not audit_transfer(ABSENT, [WITHDRAW], [WITHDRAW], client_results=[("t", UNFINISHED)])
    assert not audit_transfer(UNFINISHED, [WITHDRAW], is_listed=True)


def test_audit_accepts_reused_id_whose_first_run_is_listed_or_recovered():
    postings = [WITHDRAW, *ALL_LEGS]
    assert not audit_transfer(WHOLE, postings, is_listed=True, is_reused=True)
    assert not audit_transfer(WHOLE, postings, [WITHDRAW], is_reused=True)


def test_audit_counts_each_completed_run_of_a_resumed_id_as_a_transfer():
    assert not audit_transfer(WHOLE, ALL_LEGS * 2, is_reused=True, completed_run_count=2)
    assert not audit_transfer(ABSENT, ALL_LEGS, is_reused=True, completed_run_count=1)
    assert audit_transfer(WHOLE, ALL_LEGS * 2, is_reused=True, completed_run_count=1)
    assert audit_transfer(WHOLE, ALL_LEGS * 2, is_reused=True)
    assert audit_transfer(WHOLE, [], is_reused=True, completed_run_count=0)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (
            audit_transfer(ABSENT, [WITHDRAW]),
            "saga state is absent, but ledger state is partially applied (withdraw)",
        ),
        (audit_transfer(ABSENT, [WITHDRAW]), "differs by -10, excluding listed transfers"),
        (audit_transfer(ABSENT, ALL_LEGS), "saga state is absent, but ledger state is whole"),
        (audit_transfer(ABSENT, ALL_LEGS, [WITHDRAW, DEPOSIT]), "applied (confirm, notify)"),
        (audit_transfer(WHOLE, []), "saga state is whole, but ledger state is absent"),
        (audit_transfer(WHOLE, [WITHDRAW, *ALL_LEGS], is_reused=True), "partially applied"),
        (audit_transfer(UNFINISHED, []), "unfinished and not listed"),
        (audit_transfer(WHOLE, ALL_LEGS, is_listed=True), "but it is listed"),
        (audit_transfer(UNFINISHED, [WITHDRAW] * 2, is_listed=True), "posted 2 times"),
        (
            audit_transfer(UNFINISHED, [], [DEPOSIT], is_listed=True),
            "posted 0 times and reversed 1",
        ),
        (
            audit_transfer(WHOLE, ALL_LEGS, client_results=[("t", ABSENT)]),
            "client result is absent, but ledger state is whole",
        ),
        (
            audit_transfer(WHOLE, ALL_LEGS, balance_offset=1),
            "balance is 991, but its entries sum to 990",
        ),
    ],
)
def test_audit_reports_each_invariant_violation(messages, expected):
    assert expected in messages


@pytest.mark.parametrize(
    ("write_order", "reused_ids", "expected_subjects"),
    [("aabb", "", []), ("acac", "", []), ("aba", "", ["b"]), ("aba", "a", []), ("bab", "a", ["a"])],
)
def test_audit_reports_lock_holders_that_overlap(write_order, reused_ids, expected_subjects):
    transfers = [replace(TRANSFER, id=name, source=int(name == "c")) for name in "abc"]
    violations = audit_locks(transfers, write_order, set(reused_ids))
    assert [violation.subject for violation in violations] == expected_subjects


def test_seed_determines_plan():
    assert generate_plan(1, 100) == generate_plan(1, 100) != generate_plan(2, 100)
