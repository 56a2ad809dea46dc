import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

DEMO_COMMAND = [sys.executable, "-m", "workers.demo"]
REPOSITORY_ROOT = Path(__file__).parents[2]


def test_demo_runs_three_orders_on_temporary_database_and_exits(tmp_path):
    environment = os.environ | {"DATABASE_URL": f"sqlite:///{tmp_path}/unused.db"}

    process = subprocess.run(
        DEMO_COMMAND, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True
    )

    assert (process.returncode, process.stderr) == (0, "")
    final_statuses = re.findall(r"order-\d +place_order +(\w+)", process.stdout)
    assert final_statuses == ["COMPLETED", "COMPENSATED", "COMPLETED"]
    assert re.search(r"release_stock +compensated reserve_stock", process.stdout)
    assert re.search(r"ship_order +done .* \d+ attempts", process.stdout)
    normalized_output = " ".join(re.findall(r"\w+", process.stdout))
    assert "kettle 4000 98 0 teapot 2500 99 0" in normalized_output
    assert "alice 489500 0 bob 1000 0" in normalized_output
    assert not list(tmp_path.iterdir())


def test_demo_serves_ui_until_sigint_when_stdout_is_tty():
    master_fd, slave_fd = pty.openpty()
    process = subprocess.Popen(
        DEMO_COMMAND, cwd=REPOSITORY_ROOT, stdout=slave_fd, start_new_session=True
    )
    os.close(slave_fd)
    with process, os.fdopen(master_fd, encoding="utf-8") as lines:
        try:
            ui_url = next(
                match[1] for line in lines if (match := re.search(r"UI is at (\S+)", line))
            )
            response = httpx.get(
                f"{ui_url}/api/v1/namespaces/default/workflows/order-2", trust_env=False
            )
            assert "place_order" in response.text
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 0
    with pytest.raises(httpx.ConnectError):
        httpx.get(ui_url, trust_env=False)
