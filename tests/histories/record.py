"""Records missing histories and reports with the released wheel.

Add a scenario to `scenarios.py`, then run `python -m tests.histories.record`. Each scenario is
saved twice: at the handover between its two workers, and in its final state. Existing files
represent sagas that users have stored, so they are never overwritten.
"""

import asyncio
import json
import sys
from pathlib import Path

from tests.histories.files import HISTORY_DIRECTORY, REPORT_DIRECTORY, find_machine_details
from tests.histories.release import run_released_code


def write_missing_file(path: Path, text: str) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        print(f"recorded {path.parent.name}/{path.name}")


async def main() -> None:
    histories = await run_released_code("record-histories")
    for file_name, text in histories.items():
        if details := find_machine_details(text):
            sys.exit(f"{file_name} would contain {details}; remove them from the scenario")
    for file_name, text in histories.items():
        write_missing_file(HISTORY_DIRECTORY / file_name, text)
    for name, report in (await run_released_code("read-saved-reports")).items():
        write_missing_file(REPORT_DIRECTORY / f"{name}.json", json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    asyncio.run(main())
