"""Types of the options of steps, compensations, sagas and `Retry`."""

from datetime import timedelta

from sagas import Rejected, Report, Retry, saga, step
from tests.typing.cases.shop import place_order, reserve_stock


class NoCapacity(Rejected): ...


@step
async def notify_operator(report: Report) -> None: ...


step(timeout=timedelta(seconds=5), retry=Retry(attempts=5, base=0.5), on_doubt="hold", local=True)
saga(
    deadline=300,
    policy="warn",
    when_stuck="fail",
    dead_letter=notify_operator,
    roll_forward=Retry(cap=5),
)
reserve_stock.options(raises=(NoCapacity,), task_queue="stock")
place_order.options(deadline=timedelta(minutes=1))
Retry(unless=KeyError, within=timedelta(hours=1))
Retry(unless=lambda error: "fatal" in str(error))

step(timout=5)  # type: ignore[call-overload]
step(timeout="5s")  # type: ignore[call-overload]
step(retry=3)  # type: ignore[call-overload]
step(on_doubt="ignore")  # type: ignore[call-overload]
step(deadline=5)  # type: ignore[call-overload]
saga(policy="strict")  # type: ignore[call-overload]
saga(dead_letter=reserve_stock)  # type: ignore[arg-type]
reserve_stock.compensation(read_only=True)  # type: ignore[call-overload]
reserve_stock.options(name="other")  # type: ignore[call-arg]
reserve_stock.options(raises=(KeyError,))  # type: ignore[arg-type]
place_order.options(deadline="soon")  # type: ignore[arg-type]
Retry(attempts="3")  # type: ignore[arg-type]
Retry(backoff=2)  # type: ignore[call-arg]
