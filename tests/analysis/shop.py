"""Steps for the sagas that the tests analyze. The steps are never executed.

Each `name=` matches the output shown in docs/how-to/checking.md.
"""

from sagas import Rejected, Signal, resource, step


class Declined(Rejected): ...


class NoCapacity(Rejected): ...


approval = Signal[bool]("approval")


@resource
async def open_pool():
    yield object()


@step(name="reserve")
async def reserve_stock(item: object = None) -> str: ...


@reserve_stock.compensation(name="release")
async def release_stock(hold: str | None, item: object = None) -> None: ...


@step(name="book")
async def book_courier(item: object = None) -> str: ...


@book_courier.compensation(name="unbook")
async def cancel_courier(booking: str | None, item: object = None) -> None: ...


@step(name="quote", read_only=True)
async def get_quote(item: object = None) -> int: ...


@step(name="capture")
async def capture_payment(item: object = None) -> str: ...


@step(name="email")
async def send_email(item: object = None) -> None: ...
