import asyncio
import gc

from sagas import saga
from sagas.testing import Harness


async def test_closed_saga_leaves_no_pending_deadline_task():
    @saga(deadline=100)
    async def place_order() -> None: ...

    harness = Harness()
    await harness.run(place_order)

    tasks = [task for task in gc.get_objects() if type(task) is asyncio.Task]
    assert [task for task in tasks if task.get_loop() is harness._loop and not task.done()] == []
