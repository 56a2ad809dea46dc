"""The worker process of `sagas dev`, which is replaced whenever a Python file changes."""

import asyncio
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import watchfiles

from sagas.cli.errors import CommandError
from sagas.cli.output import print_error, print_line
from sagas.cli.processes.child import ChildProcess
from sagas.cli.processes.shutdown import wait_for_first
from sagas.cli.processes.worker import WorkerRunner

_RESTART_DELAY = 1.0


def find_source_directories(modules: list[ModuleType]) -> set[Path]:
    """Return the current directory, and the directories of any `modules` that are outside it."""
    root_packages = [sys.modules.get(module.__name__.partition(".")[0]) for module in modules]
    filenames = [getattr(module, "__file__", None) for module in [*modules, *root_packages]]
    directories = {Path(filename).resolve().parent for filename in filenames if filename}
    return {Path.cwd(), *(path for path in directories if not path.is_relative_to(Path.cwd()))}


class ReloadingWorker:
    """Runs the old worker until the new one is ready, so that a broken edit causes no downtime."""

    def __init__(self, runner: WorkerRunner, directories: set[Path]) -> None:
        self._runner, self._directories = runner, directories
        self._source_changed = asyncio.Event()
        self._children: list[ChildProcess] = []

    async def serve_forever(self, on_ready: Callable[[], None]) -> None:
        """Run workers until cancelled. Call `on_ready` when the first one is ready."""
        try:
            await wait_for_first(self._watch_files(), self._run_workers(on_ready))
        finally:
            timeout = self._runner.shutdown_timeout
            await asyncio.gather(*(child.stop_gracefully(timeout) for child in self._children))

    async def _watch_files(self) -> None:
        async for changes in watchfiles.awatch(
            *self._directories,
            watch_filter=watchfiles.PythonFilter(),
            debounce=300,
            ignore_permission_denied=True,
        ):
            for _, path in changes:
                # Python reuses stale bytecode if the file's size and mtime in seconds are equal.
                Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)
            self._source_changed.set()

    async def _run_workers(self, on_ready: Callable[[], None]) -> None:
        await self._replace_worker()
        on_ready()
        while True:
            await wait_for_first(
                self._source_changed.wait(), *map(self._handle_worker_exit, self._children)
            )
            self._source_changed.clear()
            try:
                await self._replace_worker()
            except CommandError as error:
                print_error(*error.lines)
                state = "The previous worker is still" if self._children else "No worker is"
                print_line((f"{state} running. Save a fix to reload.", "yellow"))
            else:
                print_line(("Reloaded.", "green"))

    async def _handle_worker_exit(self, child: ChildProcess) -> None:
        """Wait for `child` to exit, report the exit, and sleep for the restart delay."""
        exit_description = await child.wait_for_exit()
        self._children.remove(child)
        print_error(f"the worker {exit_description}; restarting it")
        await asyncio.sleep(_RESTART_DELAY)

    async def _replace_worker(self) -> None:
        self._children.append(ChildProcess(self._runner.run_until_stopped))
        try:
            await self._children[-1].wait_until_ready()
        except CommandError:
            await self._stop_worker(self._children[-1])
            raise
        for previous_child in self._children[:-1]:
            await self._stop_worker(previous_child)

    async def _stop_worker(self, child: ChildProcess) -> None:
        await child.stop_gracefully(self._runner.shutdown_timeout)
        self._children.remove(child)
