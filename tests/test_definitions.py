"""Validation of step and saga definitions, value serialization, and package imports."""

import math
import re
import socket
import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
from pydantic import BaseModel, Field, SecretStr

import sagas
from sagas import (
    DefinitionError,
    InvalidValue,
    Plugin,
    Retry,
    Status,
    UsageError,
    current,
    pivot,
    resource,
    saga,
    step,
)
from sagas.definitions.status import validate_transition


async def action(item: int) -> int:
    return item


@pytest.mark.parametrize(
    ("create_definition", "message"),
    [
        (lambda: step(action, timeout=-1), "timeout=-1 must be above zero"),
        (lambda: step(action, timeout="5s"), "must be a timedelta or a number of seconds"),
        (lambda: step(action, timeout=math.nan), "timeout=nan"),
        (lambda: step(action, timout=5), "did you mean timeout?"),
        (lambda: step(action, retry=3), "such as Retry(attempts=3)"),
        (lambda: step(action, on_doubt="undo"), "must be 'compensate' or 'hold'"),
        (lambda: step(action, local=True, task_queue="q"), "remove local or task_queue"),
        (lambda: step(action, rejects=["X"]), "raise Rejected"),
        (lambda: step("name"), "pass options by keyword"),
        (lambda: step(action).options(raises=(KeyError,)), "subclass of Rejected"),
        (lambda: step(action).compensation(action), "action(result, item)"),
        (lambda: saga(print), "must be an `async def`"),
        (lambda: saga(action, dead_letter=action), "must be a @step"),
        (lambda: resource(action), "yields its value"),
        (lambda: Retry(attempts=0), "attempts=0 must be an integer"),
        (lambda: Retry(base=5, cap=1), "base=5 is above cap=1"),
        (lambda: Retry(unless="KeyError"), "subclass of Exception"),
    ],
)
def test_invalid_definition_error_names_value_and_fix(create_definition, message):
    with pytest.raises(DefinitionError, match=re.escape(message)):
        create_definition()


def test_definition_error_lists_all_invalid_options():
    with pytest.raises(DefinitionError) as exc_info:
        saga(action, deadline=0, policy="strict", colour="red")
    assert len(exc_info.value.problems) == 3


def test_unserializable_annotation_raises_at_worker_start():
    @step(name="send")
    async def send_data(connection: socket.socket) -> None: ...

    with pytest.raises(DefinitionError, match=r"send: argument connection .* cannot be serialized"):
        Plugin(send_data)


def test_duration_accepts_timedelta_or_seconds():
    assert Retry(base=timedelta(seconds=2)) == Retry(base=2)


async def test_step_runs_directly_outside_saga():
    @resource
    async def open_pool():
        yield "pool"

    @step
    def read_item(item: int) -> str:
        return f"{open_pool.get()} {item} {current().attempt}"

    assert await read_item(7) == "pool 7 1"
    assert await step(action).fn(7) == 7


async def test_call_in_wrong_context_raises_usage_error_naming_valid_context():
    with pytest.raises(UsageError, match="run_in_process"):
        await saga(action)(1)
    with pytest.raises(UsageError, match="body of a @saga"):
        await pivot()
    with pytest.raises(UsageError, match="inside a step"):
        current()


@dataclass
class Blob:
    data: bytes
    ratio: float


class AliasedModel(BaseModel):
    order_id: int = Field(0, serialization_alias="orderId")


async def test_arguments_round_trip_through_serialization():
    @step(read_only=True)
    async def format_arguments(
        blob: Blob, /, *models: AliasedModel, flag: bool = True, **extra_sets: set[int]
    ) -> str:
        return repr((blob, models, flag, extra_sets))

    @saga
    async def forward_blob(blob: Blob) -> str:
        return await format_arguments(blob, AliasedModel(order_id=7), tags={1})

    blob = Blob(b"\xff\x00", math.inf)
    expected = repr((blob, (AliasedModel(order_id=7),), True, {"tags": {1}}))
    assert await forward_blob.run_in_process(blob) == expected


async def test_secret_argument_raises_instead_of_being_masked():
    @saga
    async def authenticate_user(password: SecretStr) -> None: ...

    with pytest.raises(InvalidValue, match="would arrive as asterisks"):
        await authenticate_user.run_in_process(SecretStr("hunter2"))


def test_invalid_status_transition_raises():
    assert Status("compensation-failed") is Status.COMPENSATION_FAILED
    assert validate_transition(Status.RUNNING, Status.STUCK) is Status.STUCK
    with pytest.raises(ValueError, match="cannot go from COMPLETED to COMPENSATING"):
        validate_transition(Status.COMPLETED, Status.COMPENSATING)


def test_all_exported_names_resolve():
    assert all(getattr(sagas, name).__name__ == name for name in sagas.__all__)


def test_engine_imports_neither_temporal_nor_opentelemetry():
    engine_modules = [
        f"sagas.engine.{path.stem}" for path in Path(sagas.__path__[0], "engine").glob("[a-z]*.py")
    ]
    code = f"import sys, {', '.join(engine_modules)}; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"temporalio", "opentelemetry", "sagas.runtimes", "sagas.client"} & set(
        loaded_modules
    )
