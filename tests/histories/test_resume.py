"""The current code resumes the sagas that the release left unfinished."""

import asyncio
import os
import sys

from tests.histories import resumable
from tests.histories.release import ROOT, WHEEL


async def test_released_sagas_resume_without_repeating_a_step(address, temporal):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", resumable.__name__, address, temporal.queue),
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(WHEEL), str(ROOT)])},
    )
    try:
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
    await temporal.start_worker(resumable.place_order)
    for case in resumable.CASES:
        handle = resumable.place_order.handle(temporal.client, f"{temporal.queue}-{case}")
        keys = {step.name: step.key for step in (await handle.report()).steps}
        await handle.resume()
        if case == "terminated":
            await handle.send(resumable.approval)
        await handle.result()
        ((_, name, key),) = [call for call in resumable.calls if call[0] == handle.id]
        assert (name, key) == ("ship_order", keys.get(name, key))
        await temporal.replay_history(resumable.place_order, handle.id)
