"""The saved histories of children, continued runs, pages, recoveries and local batches replay."""

import pytest
from temporalio.worker import Replayer

import sagas
from tests.histories import composed, files

PATHS = sorted(composed.DIRECTORY.glob("*.json"))


def test_every_workflow_type_has_saved_history():
    expected = {
        "reserve_batches",
        "reserve_child",
        "reserve_locally",
        "sagas.page",
        "sagas.recover",
    }
    assert {path.stem.partition("-")[2] for path in PATHS} == expected


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
async def test_saved_history_replays(path):
    replayer = Replayer(
        workflows=[],
        plugins=[sagas.Plugin(composed)],
        data_converter=files.get_data_converter(path),
        namespace="default",
    )
    await replayer.replay_workflow(files.load_history(path))
