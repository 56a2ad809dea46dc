"""Types of events and updates."""

from typing import assert_type

from sagas import Event, Handle, Signal, Update
from tests.typing.cases.shop import Hold, Order

held_event = Event[Hold]("held")
amend_update = Update[Order, Hold]("amend")
approval_signal = Signal[bool]("approval")


async def amend_order(order: Order) -> Hold:
    return Hold(id=1)


async def count_items(order: Order) -> int:
    return 1


def validate_order(order: Order) -> None: ...


async def validate_asynchronously(order: Order) -> None: ...


def validate_hold(hold: Hold) -> None: ...


async def check_valid_calls(handle: Handle[int], order: Order) -> None:
    held_event.publish(Hold(id=1))
    amend_update.set_handler(amend_order, validator=validate_order)
    amend_update.set_handler(lambda order: Hold(id=1))
    assert_type(await handle.wait_for_event(held_event, timeout=5), Hold)
    assert_type(await handle.execute_update(amend_update, order, id="request-1"), Hold)
    await handle.send(approval_signal, True, wait_for_start=5)


async def check_invalid_calls(handle: Handle[int], order: Order) -> None:
    held_event.publish(order)  # type: ignore[arg-type]
    amend_update.set_handler(count_items)  # type: ignore[arg-type]
    amend_update.set_handler(amend_order, validate_hold)  # type: ignore[arg-type]
    amend_update.set_handler(amend_order, validate_asynchronously)  # type: ignore[arg-type]
    await handle.wait_for_event(approval_signal)  # type: ignore[arg-type]
    await handle.execute_update(amend_update, Hold(id=1))  # type: ignore[misc]
    await handle.execute_update("amend", order)  # type: ignore[arg-type]
