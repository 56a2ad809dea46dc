"""Runs commands in a subprocess that imports `sagas` from the released wheel."""

import asyncio
import hashlib
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).parents[2]
VERSION = "0.1.0"
WHEEL = Path(__file__).parent / "releases" / f"temporal_sagas-{VERSION}-py3-none-any.whl"
WHEEL_SHA256 = "cc90ed32d37e6f2099414755791c94250f2dc3bffd09aac1629eb53416377097"


def assert_release_is_imported() -> None:
    """Assert that this process imports `sagas` from `WHEEL`, and that the wheel is unmodified."""
    import sagas

    assert Path(sagas.__file__).is_relative_to(WHEEL), f"{sagas.__file__} is not in {WHEEL}"
    digest = hashlib.sha256(WHEEL.read_bytes()).hexdigest()
    assert digest == WHEEL_SHA256, f"{WHEEL.name} has SHA-256 {digest}; expected {WHEEL_SHA256}"


async def run_released_code(*arguments: object) -> dict[str, Any]:
    """Run the command in `arguments` from `tests.histories.releases`, and return its result."""
    with TemporaryDirectory() as directory:
        # The SDK logs to standard output, so the result is passed in a file.
        output_path = Path(directory, "result.json")
        # Without -P the working directory, which has the current `sagas`, would precede the wheel.
        command = [sys.executable, "-P", "-m", "tests.histories.releases", output_path, *arguments]
        process = await asyncio.create_subprocess_exec(
            *map(str, command),
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(WHEEL), str(ROOT)])},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            log, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise RuntimeError(
                f"release {VERSION} exited with code {process.returncode}:\n{log.decode()[-8_000:]}"
            )
        return json.loads(output_path.read_text())
