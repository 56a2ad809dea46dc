"""Test the scripted operator's choice of repair for each type of incident."""

import pytest

from benchmarks.chaos.plan import Leg
from benchmarks.chaos.repairs import select_repair


@pytest.mark.parametrize(
    ("name", "is_in_doubt", "is_retryable", "expected_repair"),
    [
        ("withdraw", True, True, "resolve"),
        ("credit_account", True, True, "resolve"),
        ("confirm", True, True, "reject"),
        ("confirm", False, True, "retry"),
        ("reverse_withdrawal", False, True, "retry"),
        ("transfer_funds", False, False, "resolve"),
    ],
)
def test_repair_depends_on_incident_and_ledger(name, is_in_doubt, is_retryable, expected_repair):
    net_postings = {Leg.WITHDRAW: 1, Leg.DEPOSIT: 1, Leg.CONFIRM: 0}
    repair = select_repair(name, net_postings, is_in_doubt=is_in_doubt, is_retryable=is_retryable)
    assert repair == expected_repair
