"""An evicted saga is freed by reference counting, without a garbage collection."""

import asyncio
import gc
import weakref
from contextlib import suppress

import pytest

from sagas import Rejected, Signal, Status, saga, savepoint, step
from sagas.runtimes.temporal.workflow.runtime import get_current_execution
from tests.support.backends import wait_for_report, wait_until

approval = Signal[None]("approval")


class Document:
    """Stands for a large value in a saga body."""


@pytest.fixture
def disabled_collector():
    gc.disable()
    yield
    gc.enable()


@step(read_only=True)
async def read_stock() -> None: ...


@step(read_only=True)
async def reject_order() -> None:
    raise Rejected("no stock")


@step(read_only=True, task_queue="unpolled")
async def call_absent_worker() -> None:
    raise AssertionError


async def wait_in_tasks():
    async with asyncio.TaskGroup() as group:
        group.create_task(approval.wait())
        await asyncio.gather(asyncio.sleep(3600), call_absent_worker())


async def wait_after_rejection():
    with suppress(Rejected):
        async with savepoint():
            await reject_order()
    await approval.wait(timeout=3600)


ENDINGS = {
    "signal": (approval.wait, Status.RUNNING),
    "activity": (call_absent_worker, Status.RUNNING),
    "tasks": (wait_in_tasks, Status.RUNNING),
    "caught rejection": (wait_after_rejection, Status.RUNNING),
    "completion": (read_stock, Status.COMPLETED),
    "rollback": (reject_order, Status.COMPENSATED),
}


@pytest.mark.usefixtures("disabled_collector")
@pytest.mark.parametrize("ending", ENDINGS)
async def test_evicted_saga_is_freed_without_collection(temporal, ending):
    references, (finish_body, status) = [], ENDINGS[ending]

    @saga
    async def place_order() -> None:
        await read_stock()
        document = Document()
        references.extend(map(weakref.ref, (document, get_current_execution().root_context)))
        await finish_body()

    await temporal.start_worker(place_order, read_stock, reject_order, max_cached_workflows=0)
    handle = await temporal.start_saga(place_order)
    step_count = 1 if ending == "signal" else 2
    await wait_for_report(
        handle, lambda report: report.status is status and len(report.steps) == step_count
    )
    if ending == "caught rejection":
        await wait_for_report(handle, lambda report: report.waiting_for)

    await wait_until(lambda: references and not any(reference() for reference in references))


def get_rate():
    return 2


async def test_closure_of_an_evicted_saga_can_use_its_globals(temporal):
    closures = []

    @saga
    async def place_order() -> None:
        closures.append(lambda: get_rate())

    await temporal.run_saga(place_order)
    await wait_until(lambda: closures[0].__globals__["get_rate"] is get_rate)

    assert closures[0]() == 2
