"""Checks of a confirmation's signature, and of `transaction(independent=...)`."""

from sagas import Retry, transaction
from tests.typing.cases.shop import Hold, Order, get_price, reserve_stock


@reserve_stock.confirmation
async def sell_stock(hold: Hold, order: Order, quantity: int = 1) -> None: ...


@get_price.confirmation(name="fix price", timeout=5, retry=Retry(attempts=9))
def fix_price(cents: int, order: Order, *, currency: str) -> None: ...


@reserve_stock.confirmation  # type: ignore[arg-type]
async def sell_with_wrong_result_type(hold: str, order: Order, quantity: int = 1) -> None: ...


@reserve_stock.confirmation(timeout=5)  # type: ignore[arg-type]
async def sell_without_arguments(hold: Hold) -> None: ...


async def open_transactions() -> None:
    async with transaction(independent=True, deadline=5):
        pass
    async with transaction(independent="yes"):  # type: ignore[arg-type]
        pass
