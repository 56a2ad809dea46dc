"""Checks of a compensation's signature against the signature of its step."""

from sagas import Retry
from tests.typing.cases.shop import Hold, Order, get_price, reserve_stock


@reserve_stock.compensation
async def release_stock(hold: Hold | None, order: Order, quantity: int = 1) -> None: ...


@reserve_stock.compensation(name="release", timeout=5, retry=Retry(attempts=9))
def release_with_options(hold: Hold | None, order: Order, quantity: int = 1) -> None: ...


@get_price.compensation
async def discard_price_with_keywords(
    cents: int | None, order: Order, *, currency: str
) -> None: ...


@reserve_stock.undo_with
async def release_inline(hold: Hold | None, order: Order, quantity: int = 1) -> None: ...


@reserve_stock.compensation  # type: ignore[arg-type]
async def release_with_non_optional_result(hold: Hold, order: Order, quantity: int = 1) -> None: ...


@reserve_stock.compensation(timeout=5)  # type: ignore[arg-type]
async def release_with_options_and_non_optional_result(
    hold: Hold, order: Order, quantity: int = 1
) -> None: ...


@reserve_stock.compensation  # type: ignore[arg-type]
async def release_with_wrong_result_type(
    hold: str | None, order: Order, quantity: int = 1
) -> None: ...


@reserve_stock.compensation  # type: ignore[arg-type]
async def release_without_result(order: Order, quantity: int = 1) -> None: ...


@reserve_stock.compensation  # type: ignore[arg-type]
async def release_without_arguments(hold: Hold | None) -> None: ...


@reserve_stock.compensation  # type: ignore[arg-type]
async def release_with_wrong_argument_type(
    hold: Hold | None, order: str, quantity: int = 1
) -> None: ...


@reserve_stock.undo_with  # type: ignore[arg-type]
def release_inline_synchronously(hold: Hold | None, order: Order, quantity: int = 1) -> None: ...
