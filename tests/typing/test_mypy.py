"""Type-check the modules in `cases` with mypy.

Each invalid line has an ignore comment for its expected error code. If mypy accepts that line,
`--warn-unused-ignores` reports the comment and the test fails.
"""

import subprocess
import sys
from pathlib import Path

CASES_DIRECTORY = Path(__file__).parent / "cases"


def test_mypy_reports_invalid_usage_and_infers_types_of_valid_usage():
    files = sorted(CASES_DIRECTORY.glob("*.py"))
    mypy_result = subprocess.run(
        [sys.executable, "-m", "mypy", "--warn-unused-ignores", "--follow-imports=silent", *files],
        cwd=CASES_DIRECTORY.parents[2],
        capture_output=True,
        text=True,
    )
    assert mypy_result.returncode == 0, mypy_result.stdout + mypy_result.stderr
    assert f"no issues found in {len(files)} source files" in mypy_result.stdout
