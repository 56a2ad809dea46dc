"""Replay hand-written sagas with the SDK's replayer. Argument: the directory of the histories."""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer

from benchmarks.implementations.hand_written_workflow import HandWrittenSaga


async def replay_histories(directory: Path) -> None:
    async def load_histories() -> AsyncIterator[WorkflowHistory]:
        for file in directory.iterdir():
            yield WorkflowHistory.from_json(file.stem, file.read_text())

    replayer = Replayer(workflows=[HandWrittenSaga], data_converter=pydantic_data_converter)
    await replayer.replay_workflows(load_histories())


if __name__ == "__main__":
    asyncio.run(replay_histories(Path(sys.argv[1])))
