"""Test the oracle on consistent and inconsistent ledgers, and the generator and monkeypatches."""

from dataclasses import replace

import pytest

from sagas import Report, Status
from tests.model.generator import generate_case
from tests.model.ledger import Request
from tests.model.mechanisms import MONKEYPATCHES, disable_mechanisms
from tests.model.oracle import Observation, find_lock_overlaps, find_violations
from tests.model.plans import Case, Effect, Fault, Node, NodeType, Plan, Schedule

CASE = Case("saga", Plan(nodes=[Node(id=1, type=NodeType.STEP)]), Schedule(Fault.DEPLOY))
WRITE = Request("saga", "key", 1, False, "(1, 'ok')", "'ok'", effective_at=1)
COMPENSATION = replace(WRITE, is_compensation=True, effective_at=2)
EFFECT = Effect(node_id=1, argument=WRITE.argument, result=WRITE.result)


def check_saga(status, requests, *, is_listed=False, **fields):
    observation = Observation(Report(id="saga", saga="saga", status=status), **fields)
    return "; ".join(find_violations(CASE, observation, requests, is_listed=is_listed))


def test_oracle_accepts_true_statuses():
    assert not check_saga(Status.COMPLETED, [WRITE, WRITE], believed_effects=[EFFECT])
    assert not check_saga(Status.COMPENSATED, [WRITE, COMPENSATION])
    assert not check_saga(Status.EXPIRED, [WRITE, replace(COMPENSATION, result=None)])
    faults = [Fault.TERMINATE]
    assert not check_saga(Status.INTERRUPTED, [WRITE], is_listed=True, injected_faults=faults)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (check_saga(Status.COMPLETED, [], believed_effects=[EFFECT]), "lacks [#1"),
        (
            check_saga(
                Status.COMPLETED, [WRITE, replace(WRITE, key="other")], believed_effects=[EFFECT]
            ),
            "also has [#1",
        ),
        (check_saga(Status.COMPENSATED, [replace(WRITE, effective_at=3), COMPENSATION]), "has [#1"),
        (check_saga(Status.COMPENSATED, [WRITE, replace(COMPENSATION, result="")]), "has [#1"),
        (check_saga(Status.COMPENSATED, [], has_pivoted=True), "had passed its pivot"),
        (
            check_saga(Status.COMPENSATED, [WRITE, replace(COMPENSATION, argument="(2, 'ok')")]),
            "several arguments",
        ),
        (check_saga(Status.STUCK, [replace(WRITE, argument="(1, None)")]), "was sent 'ok'"),
        (check_saga(Status.RUNNING, []), "RUNNING and not listed"),
        (check_saga(Status.STUCK, []), "STUCK and not listed"),
        (
            check_saga(Status.BLOCKED, [], is_listed=True, injected_faults=[Fault.DEPLOY]),
            "without a harmful fault",
        ),
    ],
)
def test_oracle_reports_each_violation(messages, expected):
    assert expected in messages


def test_oracle_reports_overlap_of_lock_holders():
    for time, expected_count in [(1.5, 1), (3, 0)]:
        other_requests = [replace(WRITE, saga_id="other", effective_at=time)]
        assert (
            len(list(find_lock_overlaps([WRITE, COMPENSATION], [other_requests]))) == expected_count
        )


def test_seed_and_index_determine_case():
    assert generate_case(1, 0) == generate_case(1, 0) != generate_case(2, 0)


def test_each_monkeypatch_names_existing_attribute():
    with disable_mechanisms(MONKEYPATCHES):
        pass
