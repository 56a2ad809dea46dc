"""The steps and compensations. Each logs its request in the ledger and follows its `Behavior`."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from temporalio import activity

from sagas import DefinitionError, Rejected, Step, current, step
from tests.model.ledger import Ledger, Request
from tests.model.plans import PAUSED_BEHAVIORS, Behavior, Effect, ValueType, get_root_id
from tests.model.values import (
    IS_VERSION_2,
    Approved,
    Booking,
    Call,
    Declined,
    Payment,
    create_result,
    format_arguments,
    format_value,
)

LEDGER_VARIABLE = "MODEL_LEDGER"
STEP_TIMEOUT = 1.0
"""Also the default `settle`."""
THREAD_STEP_TIMEOUT = 4.0
_LATE_WRITE_DELAY = 1.7 * STEP_TIMEOUT
_THREAD_WRITE_DELAY = 0.75 * THREAD_STEP_TIMEOUT


def _get_ledger() -> Ledger:
    return Ledger(Path(os.environ[LEDGER_VARIABLE]))


def _log_write(key: str, call: Call, value: object, delay: float = 0) -> None:
    """Log a write that takes effect `delay` seconds after the server started this attempt.

    The server's time is used because a slow worker could otherwise write after `settle`.
    """
    info = activity.info()
    arguments, result = format_arguments(call, value), format_value(create_result(call, value))
    effective_at = info.started_time.timestamp() + delay
    request = Request(info.workflow_id, key, call.node_id, False, arguments, result, effective_at)
    _get_ledger().add_request(request)


async def _run_attempt(call: Call, value: object) -> object:
    context, behavior = current(), call.behavior
    if behavior in PAUSED_BEHAVIORS and not _get_ledger().enter_pause(
        context.saga_id, call.node_id
    ):
        behavior = Behavior.SUCCEED
    match behavior, context.attempt == 1:
        case (Behavior.REJECT, _) | (Behavior.LOSE_REPLY_THEN_REJECT, False):
            raise Rejected(f"node {call.node_id} is rejected")
        case (Behavior.LOSE_REPLY, _) | (
            Behavior.LOSE_REPLY_ONCE | Behavior.LOSE_REPLY_THEN_REJECT,
            True,
        ):
            _log_write(context.key, call, value)
            raise ConnectionError("the reply was lost")
        case (Behavior.WRITE_LATE | Behavior.PAUSE_AND_WRITE_LATE, _) | (
            Behavior.WRITE_LATE_ONCE,
            True,
        ):
            _log_write(context.key, call, value, _LATE_WRITE_DELAY)
            await asyncio.Event().wait()
        case Behavior.PAUSE, _:
            _log_write(context.key, call, value)
            await asyncio.Event().wait()
        case Behavior.WRITE_IN_THREAD, _:
            _log_write(context.key, call, value, _THREAD_WRITE_DELAY)
            await asyncio.to_thread(time.sleep, _THREAD_WRITE_DELAY)
    _log_write(context.key, call, value)
    return create_result(call, value)


def _run_compensation(result: object, call: Call, value: object) -> None:
    context, ledger = current(), _get_ledger()
    is_pausing = call.behavior is Behavior.PAUSE_COMPENSATION
    if is_pausing and ledger.enter_pause(context.saga_id, call.node_id):
        raise ConnectionError("the compensation is paused")
    arguments = format_arguments(call, value)
    result_text = None if result is None else format_value(result)
    ledger.add_request(
        Request(
            context.saga_id, context.key, call.node_id, True, arguments, result_text, time.time()
        )
    )


def _define_step(name: str, annotation: object) -> Step:
    """Define a compensated step that receives and returns a value of type `annotation`."""

    async def apply_effect(call: Call, value: annotation) -> annotation:
        return await _run_attempt(call, value)

    async def remove_effect(result: annotation | None, call: Call, value: annotation) -> None:
        _run_compensation(result, call, value)

    defined_step = step(name=f"apply_{name}", heartbeat_timeout=8)(apply_effect)
    defined_step.compensation(name=f"remove_{name}")(remove_effect)
    return defined_step


apply_text = _define_step("text", str)
apply_payment = _define_step("payment", Payment)
STEPS_BY_VALUE_TYPE = {
    ValueType.PLAIN: apply_text,
    ValueType.TIMESTAMP: apply_text,
    ValueType.SUBCLASS: apply_payment,
    ValueType.INFINITY: apply_payment,
    ValueType.UNSET_FIELD: apply_payment,
    ValueType.DEFAULT_FACTORY: _define_step("booking", Booking),
}
# Refusing the ambiguous union is allowed. The interpreter then skips the step.
with suppress(DefinitionError):
    STEPS_BY_VALUE_TYPE[ValueType.UNION] = _define_step("decision", Approved | Declined)

if IS_VERSION_2:

    @step(read_only=True)
    async def apply_legacy(call: Call, value: str) -> str | None:
        """Return `None`, because this version has no side effect."""

else:
    apply_legacy = _define_step("legacy", str)


@step(heartbeat_timeout=8)
async def reverse_effect(effect: Effect) -> None:
    """Remove an effect of a completed saga, which knows its values but not its idempotency key."""
    ledger = _get_ledger()
    for request in ledger.read_requests(get_root_id(current().saga_id)):
        if (request.node_id, request.argument) == (effect.node_id, effect.argument):
            ledger.add_request(replace(request, is_compensation=True, effective_at=time.time()))


@activity.defn
async def apply_raw(call: Call, value: str) -> str:
    """A Temporal activity with a side effect, which is not a step."""
    _log_write(f"raw {call.start_count} {call.node_id}", call, value)
    return value
