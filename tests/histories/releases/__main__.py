"""The commands that `run_released_code` runs on the released wheel.

The non-public `sagas` names in this module are those of the wheel, not of the current code.
"""

import asyncio
import json
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from sagas.runtimes.temporal.story import tell

from sagas.client.dev_server import start_dev_server
from sagas.runtimes.temporal.history import read_saved
from tests.histories import driver, files
from tests.histories.driver import ScenarioRun
from tests.histories.ledger import Ledger
from tests.histories.release import assert_release_is_imported
from tests.histories.scenarios import REPEATABLE_SCENARIOS, SCENARIOS

# The scenarios whose histories are also saved with a payload codec.
CODEC_SCENARIOS = {
    "blocked",
    "dead-letter",
    "local-cancelled",
    "option-overrides",
    "recovery-stuck",
    "transaction-cancelled",
    "waiting-rejected",
}


async def fetch_reports(runs: list[ScenarioRun]) -> dict[str, object]:
    reports = await asyncio.gather(*(run.handle.report() for run in runs))
    return {report.id: report.model_dump(mode="json") for report in reports}


async def start_sagas(address: str, ledger_path: str) -> dict[str, object]:
    """Take each repeatable scenario to its handover, and return the reports by saga id."""
    with closing(Ledger(Path(ledger_path))) as ledger:
        runs = await driver.create_runs(address, ledger, REPEATABLE_SCENARIOS)
        await driver.run_first_worker(runs)
        return await fetch_reports(runs)


async def read_server_reports(address: str, ledger_path: str) -> dict[str, object]:
    """Return the report of each repeatable scenario by saga id."""
    with closing(Ledger(Path(ledger_path))) as ledger:
        return await fetch_reports(await driver.create_runs(address, ledger, REPEATABLE_SCENARIOS))


async def read_saved_reports() -> dict[str, object]:
    """Return the report of each saved snapshot by name."""
    reports = {}
    for name, paths in files.list_snapshots().items():
        histories = [
            await read_saved(files.load_history(path), files.get_data_converter(path), "default")
            for path in paths
        ]
        reports[name] = tell(histories).report.model_dump(mode="json")
    return reports


async def export_histories(runs: list[ScenarioRun], stage: str) -> dict[str, str]:
    """Return the JSON text of each history of `runs` by file name."""
    texts = {}
    for run in runs:
        for index, history in enumerate(await run.fetch_histories()):
            suffix = f".recovery-{index}" if index else ""
            texts[f"{run.saga_id}.{stage}{suffix}.json"] = files.format_history(history)
    return texts


async def record_histories() -> dict[str, str]:
    """Run the scenarios that have no saved history, and return the JSON text by file name."""
    with (
        TemporaryDirectory() as directory,
        closing(Ledger(Path(directory, "ledger.db"))) as ledger,
    ):
        async with await start_dev_server() as server:
            address = server.client.service_client.config.target_host
            runs = [
                run
                for run in await driver.create_runs(address, ledger, SCENARIOS)
                if (not run.has_codec or run.scenario.name in CODEC_SCENARIOS)
                and not (files.HISTORY_DIRECTORY / f"{run.saga_id}.final.json").exists()
            ]
            await driver.run_first_worker(runs)
            texts = await export_histories(runs, "handover")
            async with driver.run_workers(runs):
                await driver.run_concurrently(runs, ScenarioRun.run_to_completion)
            return texts | await export_histories(runs, "final")


COMMANDS = {
    "start-sagas": start_sagas,
    "read-server-reports": read_server_reports,
    "read-saved-reports": read_saved_reports,
    "record-histories": record_histories,
}


def main(output_path: str, command: str, *arguments: str) -> None:
    assert_release_is_imported()
    # A repair and a recovery store the operator's user name and host name in the history.
    with (
        mock.patch("getpass.getuser", return_value="operator"),
        mock.patch("socket.gethostname", return_value="example.com"),
    ):
        result = asyncio.run(COMMANDS[command](*arguments))
    Path(output_path).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
