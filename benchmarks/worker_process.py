"""Run a worker in a process of its own, without a client's load."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def start_worker_process(module_name: str, *args: str) -> Iterator[psutil.Process]:
    """Run `serve_task_queue(*args)` of the module until the context exits.

    The process imports only that module, so a hand-written worker does not load this library.
    """
    script = (
        f"import asyncio, logging, sys; from {module_name} import serve_task_queue; "
        "logging.disable(logging.WARNING); asyncio.run(serve_task_queue(*sys.argv[1:]))"
    )
    with subprocess.Popen([sys.executable, "-c", script, *args], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            while (line := process.stdout.readline()) != b"ready\n":
                if not line:
                    raise RuntimeError(f"the worker of {module_name} exited before it was ready")
            yield psutil.Process(process.pid)
        finally:
            process.kill()
