import asyncio
import json
import logging
import subprocess
import sys

import pytest
from pydantic import BaseModel

from sagas import RolledBack, UsageError, saga, step
from sagas.telemetry.logs import configure_logging
from tests.support.ledger import ONE_ATTEMPT, TWO_ATTEMPTS, Declined

CARD = "4111-1111"

logger = logging.getLogger("shop")

pytestmark = pytest.mark.usefixtures("root_logger")


def read_json_records(capsys):
    return [json.loads(line) for line in capsys.readouterr().err.splitlines()]


async def test_application_log_records_include_saga_step_and_trace_fields(
    telemetry, backend, capsys
):
    configure_logging("json", "INFO")

    @step(read_only=True)
    def charge_card() -> None:
        logger.info("charging", extra={"cents": 5})

    @saga
    async def place_order() -> None:
        logger.info("in the body")
        await charge_card()

    handle = await backend.start_saga(place_order)
    await handle.result()

    lines = {line["message"]: line for line in read_json_records(capsys)}
    span = telemetry.find_spans("step charge_card")[0]
    saga_fields = {"saga": "place_order", "saga_id": handle.id, "trace_id": f"{span.trace_id:032x}"}
    step_fields = {
        "step": "charge_card",
        "attempt": 1,
        "span_id": f"{span.span_id:016x}",
        "cents": 5,
    }
    assert (saga_fields | step_fields).items() <= lines["charging"].items()
    for message in (
        "saga started",
        "in the body",
        "charge_card succeeded",
        "saga closed as COMPLETED",
    ):
        assert saga_fields.items() <= lines[message].items()


async def test_saga_body_log_record_is_not_repeated_on_replay(temporal, capsys):
    configure_logging("text", "INFO")

    @saga
    async def place_order() -> None:
        logger.info("in the body")
        await asyncio.sleep(0.001)

    await temporal.start_worker(place_order, max_cached_workflows=0)
    await temporal.run_saga(place_order)

    assert capsys.readouterr().err.count("in the body") == 1


async def test_each_failed_attempt_logs_one_traceback(backend, capsys):
    configure_logging("json", "INFO")

    @step(read_only=True, retry=TWO_ATTEMPTS)
    async def charge_card() -> None:
        raise ConnectionError("the bank is down")

    @saga
    async def place_order() -> None:
        await charge_card()

    await backend.run_expecting_error(RolledBack, place_order)

    failures = [line for line in read_json_records(capsys) if "exception" in line]
    assert [(line["level"], line["attempt"]) for line in failures] == [
        ("WARNING", 1),
        ("WARNING", 2),
    ]
    assert failures[0]["exception"].splitlines()[1].endswith("in charge_card")
    assert failures[0]["exception"].endswith("ConnectionError: the bank is down")


class CardNumber(BaseModel):
    digits: int


def raise_formatted_error(card):
    raise ValueError(f"bad card {card}")


def raise_validation_error(card):
    CardNumber(digits=card)


def raise_chained_error(card):
    try:
        {}[card]
    except KeyError as error:
        raise RuntimeError("no such card") from error


def raise_exception_group(card):
    raise ExceptionGroup(f"all of {card}", [OSError(card), KeyError(card)])


def raise_error_with_note(card):
    error = OSError()
    error.add_note(card)
    raise error


def raise_rejection(card):
    raise Declined(card)


async def test_argument_in_exception_message_is_absent_from_spans_metrics_and_logs(
    telemetry, backend, caplog
):
    caplog.set_level(logging.INFO)
    faults = [
        raise_formatted_error,
        raise_validation_error,
        raise_chained_error,
        raise_exception_group,
        raise_error_with_note,
        raise_rejection,
    ]

    @step(read_only=True)
    async def echo_card(card: str) -> str:
        return card

    @step(read_only=True, retry=ONE_ATTEMPT)
    async def charge_card(card: str, fault_index: int) -> None:
        faults[fault_index](card)

    @saga
    async def place_order(card: str) -> None:
        calls = [charge_card(await echo_card(card), index) for index in range(6)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        raise errors[0]

    error = await backend.run_expecting_error(RolledBack, place_order, CARD)

    assert CARD in error.report.cause
    for type_name in ("ValueError", "ValidationError", "KeyError", "ExceptionGroup", "OSError"):
        assert type_name in caplog.text
    spans = [span.to_json() for span in telemetry.exporter.get_finished_spans()]
    assert CARD not in f"{caplog.text} {spans} {await telemetry.collect_points()}"


@pytest.mark.parametrize(("level", "messages"), [("WARNING", True), ("DEBUG", False)])
async def test_traceback_includes_exception_message_when_enabled(capsys, level, messages):
    configure_logging("text", level, messages=messages)

    @step(read_only=True, retry=ONE_ATTEMPT)
    async def charge_card(card: str) -> None:
        raise_formatted_error(card)

    @saga
    async def place_order(card: str) -> None:
        await charge_card(card)

    with pytest.raises(RolledBack):
        await place_order.run_in_process(CARD)

    stderr = capsys.readouterr().err
    assert f"ValueError: bad card {CARD}" in stderr
    assert "sagas/engine" not in stderr


@pytest.mark.parametrize("format", ["text", "json"])
def test_control_characters_are_escaped(capsys, format):
    configure_logging(format, "INFO")
    unsafe_text = "a\nINFO forged\r\x1b[2J\x9b\u2028\u202e"

    logger.error(unsafe_text, extra={"saga_id": unsafe_text}, exc_info=ValueError(unsafe_text))

    first_line, *continuation_lines = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert all(line.isprintable() for line in [first_line, *continuation_lines])
    assert all(line.startswith("    ") for line in continuation_lines)
    assert first_line.count("a\\nINFO forged") >= 2


def test_second_configure_logging_call_replaces_handler(capsys):
    configure_logging("text", "INFO")
    configure_logging(" JSON ", "warning")

    logger.info("below the level")
    logger.warning("at the level")

    assert [line["message"] for line in read_json_records(capsys)] == ["at the level"]


@pytest.mark.parametrize(
    ("format", "level", "expected_message"),
    [("xml", "INFO", "'xml' is not a log format"), ("text", "LOUD", "'LOUD' is not a log level")],
)
def test_invalid_log_format_or_level_raises_usage_error(format, level, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        configure_logging(format, level)


def test_in_process_saga_without_provider_does_not_import_opentelemetry():
    program = """
import asyncio, sys, sagas
@sagas.step(read_only=True)
async def read_stock() -> None: ...
@sagas.saga
async def place_order() -> None:
    await read_stock()
asyncio.run(place_order.run_in_process())
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
