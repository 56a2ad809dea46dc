"""Runs the `sagas` command in a subprocess."""

import asyncio
import sys
from pathlib import Path

from tests.cli.terminal import CommandResult

ROOT = Path(__file__).parents[2]


async def run_sagas_command(*args):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "sagas.cli", *map(str, args), stdout=pipe, stderr=pipe, cwd=ROOT
    )
    stdout_bytes, stderr_bytes = await process.communicate()
    return CommandResult(process.returncode, stdout_bytes.decode(), stderr_bytes.decode())
