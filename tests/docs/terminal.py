"""Runs the commands of a page's `console` blocks in a shell, and checks their output."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from sagas.client.dev_server import find_free_port

DURATION_PATTERN = re.compile(r"\b\d+(\.\d+)? ?(ms|s)\b")


def normalize_line(line):
    """Mask the durations in `line` and collapse its whitespace, as both vary between runs."""
    return " ".join(DURATION_PATTERN.sub("TIME", line).split())


def parse_commands(block):
    """Yield each `$ ` command of `block`, with the output lines that follow it."""
    for entry in re.split(r"^\$ ", block.content, flags=re.MULTILINE)[1:]:
        command, *expected_lines = entry.replace("\\\n", "").splitlines()
        yield command, expected_lines


class Terminal(ExitStack):
    """A shell in `directory`. Exiting the context stops the servers that it started."""

    def __init__(self, directory, **environment):
        super().__init__()
        self.directory, self.port = directory, find_free_port()
        self.environment = os.environ | environment
        self.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment["TEMPORAL_ADDRESS"] = f"localhost:{self.port}"

    def run_block(self, block):
        """Run each command of `block`, and assert that it prints the expected lines in order."""
        for command, expected_lines in parse_commands(block):
            is_server = command.startswith("sagas dev")
            output = self._start_dev_server(command) if is_server else self._run_command(command)
            # The iterator is shared between the searches, which enforces the order.
            actual_lines = map(normalize_line, output.splitlines())
            for expected in expected_lines:
                is_printed = any(normalize_line(expected) in actual for actual in actual_lines)
                assert is_printed, f"{command}\n{expected}\n{output}"

    def _start_process(self, command, **streams):
        return subprocess.Popen(
            command, shell=True, cwd=self.directory, env=self.environment, text=True, **streams
        )

    def _run_command(self, command):
        process = self._start_process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        stdout, stderr = process.communicate()
        # Some documented commands exit non-zero on purpose. The caller checks their stdout.
        assert stdout or process.returncode == 0, f"{command}\n{stderr}"
        return stdout

    def _start_dev_server(self, command):
        """Start `command` in the background on free ports, and return its output up to "Ready"."""
        command = f"exec {command} --port {self.port} --ui-port {find_free_port()}"
        process = self.enter_context(self._start_process(command, stdout=subprocess.PIPE))
        self.callback(process.send_signal, signal.SIGTERM)
        output = ""
        for line in process.stdout:
            output += line
            if line.startswith("Ready"):
                break
        return output
