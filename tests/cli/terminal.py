"""Test driver that runs each `sagas` command in a separate process."""

import asyncio
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.backends import wait_until

SAGAS_EXECUTABLE = str(Path(sys.executable).with_name("sagas"))

# Importing the SDK dominates a short command's run time, so a fork server preloads it.
_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload([__name__, "typer", "rich.progress", "sagas.worker.plugin"])

_EXCLUDED_ENV_PREFIXES = ("TEMPORAL_", "SAGAS_", "OTEL_", "FORCE_COLOR", "PYTHONDONTWRITEBYTECODE")


@dataclass
class CommandResult:
    """The exit code, standard output and standard error of a finished command."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def assert_error(self, exit_code, *fragments):
        """Assert `exit_code`, and that the only output is one error line with all `fragments`."""
        assert (self.exit_code, self.stdout) == (exit_code, ""), self
        assert self.stderr.startswith("Error: ") and self.stderr.count("\n") == 1, self.stderr
        assert all(fragment in self.stderr for fragment in fragments), self.stderr


class Terminal:
    """A working directory and an environment. Exiting the context kills background processes."""

    def __init__(self, directory, **variables):
        self.directory = directory
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_EXCLUDED_ENV_PREFIXES)
        } | variables
        self._processes = []

    async def __call__(self, *args, stdin=b"", **variables):
        """Run `sagas` with `args` and the extra environment `variables`, and return its result."""
        stream_paths = [self._generate_log_path() for _ in range(3)]
        stdin_path, stdout_path, stderr_path = stream_paths
        stdin_path.write_bytes(stdin)
        process = _FORK_CONTEXT.Process(
            target=_run_cli, args=[args, self.directory, self.env | variables, stream_paths]
        )
        process.start()
        try:
            await wait_until(lambda: not process.is_alive())
        finally:
            process.kill()
        return CommandResult(process.exitcode, stdout_path.read_text(), stderr_path.read_text())

    def start_process(self, *args, program=SAGAS_EXECUTABLE, **variables):
        """Start `program` with `args` in the background."""
        process = BackgroundProcess(
            [program, *args], self.directory, self.env | variables, self._generate_log_path()
        )
        self._processes.append(process)
        return process

    async def start_worker(self, *args, **variables):
        process = self.start_process("worker", *args, **variables)
        await process.wait_for_output("worker is ready")
        return process

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*(process.kill_tree() for process in self._processes))

    def _generate_log_path(self):
        return self.directory / f".{uuid.uuid4()}.log"


class BackgroundProcess(subprocess.Popen):
    """A process in its own process group, with both output streams written to `log_path`."""

    def __init__(self, command, directory, env, log_path):
        self._log_path = log_path
        with log_path.open("wb") as log_file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log_file, "stderr": log_file}
            super().__init__(command, cwd=directory, env=env, process_group=0, **streams)

    @property
    def output(self):
        return self._log_path.read_text()

    async def wait_for_output(self, text, count=1):
        await wait_until(lambda: self.poll() is not None or self.output.count(text) >= count)
        assert self.output.count(text) >= count, self.output

    async def wait_for_exit(self):
        await wait_until(lambda: self.poll() is not None)
        return self.returncode

    def list_descendants(self):
        """Return the command line of each descendant process, keyed by process id."""
        processes, descendants = _list_processes(), {self.pid: ""}
        while children := {
            pid: command
            for pid, (parent_pid, command) in processes.items()
            if parent_pid in descendants and pid not in descendants
        }:
            descendants |= children
        del descendants[self.pid]
        return descendants

    async def kill_tree(self):
        if self.poll() is None:
            for pid in [*self.list_descendants(), self.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        await self.wait_for_exit()


async def wait_for_processes_to_exit(pids):
    await wait_until(lambda: not set(pids) & set(_list_processes()))


def find_free_port_range(count=1):
    """Return the first of `count` consecutive free ports, below the ephemeral port range."""
    while True:
        first_port = 20_000 + uuid.uuid4().int % 10_000
        with suppress(OSError):
            for port in range(first_port, first_port + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first_port


def _list_processes():
    """Return the parent process id and command line of each non-zombie process, keyed by id."""
    table = subprocess.check_output(["ps", "-Awwo", "pid=,ppid=,state=,args="], text=True)
    fields = [line.split(None, 3) for line in table.splitlines()]
    return {int(pid): (int(ppid), args) for pid, ppid, state, args in fields if state[0] != "Z"}


def _run_cli(args, directory, env, stream_paths):
    """Run the CLI in a forked process, with its standard streams redirected to `stream_paths`."""
    from sagas.cli import main

    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, (path, mode) in enumerate(zip(stream_paths, "rww", strict=True)):
        with path.open(mode) as stream:
            os.dup2(stream.fileno(), descriptor)
    sys.stdin, sys.argv = os.fdopen(0), ["sagas", *args]
    main()
