"""Models, steps and a saga that the other cases import. The cases are type-checked, never run."""

from pydantic import BaseModel

from sagas import saga, step


class Order(BaseModel):
    sku: str


class Hold(BaseModel):
    id: int


@step
async def reserve_stock(order: Order, quantity: int = 1) -> Hold:
    return Hold(id=quantity)


@step(timeout=10)
def get_price(order: Order, *, currency: str) -> int:
    return 1


@saga
async def place_order(order: Order, id: int = 0) -> Hold:
    return await reserve_stock(order)
