"""Literal idempotency keys. They are activity ids, and external services store them."""

from sagas.engine.keys import (
    KeyGenerator,
    PivotPosition,
    derive_compensation_key,
    derive_key,
    derive_retry_key,
)
from tests.stored_format.golden_files import load_section

KEYS = load_section("keys")


def test_step_key_depends_on_name_pivot_position_and_count():
    generator = KeyGenerator(KEYS["seed"])

    assert generator.allocate_call("charge", PivotPosition.BEFORE) == (1, KEYS["first_call"])
    assert generator.allocate_call("réserve", PivotPosition.BEFORE) == (2, KEYS["different_step"])
    assert generator.allocate_call("charge", PivotPosition.BEFORE) == (3, KEYS["second_call"])
    assert generator.allocate_call("charge", PivotPosition.PIVOT_STEP) == (4, KEYS["pivot_step"])
    assert generator.allocate_call("charge", PivotPosition.AFTER) == (5, KEYS["after_pivot"])


def test_step_key_depends_on_seed():
    generator = KeyGenerator("run-2")
    assert generator.allocate_call("charge", PivotPosition.BEFORE) == (1, KEYS["different_seed"])


def test_dead_letter_key_depends_on_count_and_takes_no_call_number():
    generator = KeyGenerator(KEYS["seed"])

    assert generator.allocate_dead_letter_key() == KEYS["first_dead_letter"]
    assert generator.allocate_dead_letter_key() == KEYS["second_dead_letter"]
    assert generator.allocate_call("charge", PivotPosition.BEFORE) == (1, KEYS["first_call"])


def test_compensation_and_retry_keys_derive_from_step_key():
    assert derive_compensation_key(KEYS["first_call"]) == KEYS["compensation"]
    assert derive_retry_key(KEYS["first_call"]) == KEYS["retry"]
    assert derive_key(KEYS["compensation"], "refund 1") == KEYS["inline_compensation_call"]
