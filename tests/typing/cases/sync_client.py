"""Types of `SyncClient` and its handles."""

from typing import assert_type

from sagas import Report, Signal, SyncClient
from tests.typing.cases.shop import Hold, Order, place_order

approval_signal = Signal[bool]("approval")


def check_calls(client: SyncClient, order: Order) -> None:
    assert_type(client.run(place_order, "order-1", order), Hold)
    assert_type(client.get_handle("order-1", place_order).result(), Hold)
    handle = client.start(place_order, "order-1", order)
    assert_type(handle.result(timeout=5), Hold)
    assert_type(handle.report(), Report)
    assert_type(handle.cancel(reason="duplicate"), bool)
    handle.send(approval_signal, True)
    handle.retry(reasn="fixed")  # type: ignore[call-arg]
    client.start(place_order, "order-1", 5)  # type: ignore[arg-type]
