"""The only module in this directory that imports non-public names of the current `sagas`."""

from pathlib import Path

from sagas import Report
from sagas.client.dev_server import start_dev_server
from sagas.runtimes.temporal.history.reader import read_saved_history
from sagas.runtimes.temporal.history.snapshot import build_snapshot
from tests.histories.files import get_data_converter, load_history

__all__ = ["read_report", "start_dev_server"]


async def read_report(paths: list[Path]) -> Report:
    """Build the report from `paths`: a saga's history file, then those of its recoveries."""
    histories = [
        await read_saved_history(load_history(path), get_data_converter(path), "default")
        for path in paths
    ]
    return build_snapshot(histories).report
