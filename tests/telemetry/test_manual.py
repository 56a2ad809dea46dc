import subprocess
import sys

from tests.docs.pages import extract_python_source


def test_observability_example_prints_trace_and_logs_trace_id(tmp_path):
    (script_path := tmp_path / "page.py").write_text(
        extract_python_source("docs/how-to/observability.md")
    )

    process = subprocess.run(
        [sys.executable, script_path], capture_output=True, text=True, check=True
    )

    trace_id = process.stderr.split()[-1]
    assert f'"trace_id": "0x{trace_id}"' in process.stdout
    assert '"name": "step look_up"' in process.stdout
