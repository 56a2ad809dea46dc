"""The application module that docs/how-to/outbox.md imports as `orders`."""

from pydantic import BaseModel
from sqlalchemy import Column, MetaData, Table, Text

from sagas import saga

metadata = MetaData()
order_table = Table("orders", metadata, Column("id", Text, primary_key=True), Column("sku", Text))


class Order(BaseModel):
    id: str
    sku: str


@saga
async def place_order(order: Order) -> str:
    return order.sku
