import re
from pathlib import Path

from sagas.analysis import find_missing_compensations
from sagas.analysis.check import check_modules
from tests.analysis import raw_command_sagas


def test_check_reports_raw_commands_before_pivot():
    lines = Path(raw_command_sagas.__file__).read_text().splitlines()
    markers = [(number, re.search(r"# ! (\S+)$", line)) for number, line in enumerate(lines, 1)]
    findings = check_modules([raw_command_sagas]).findings
    assert [(finding.line, finding.code, finding.severity) for finding in findings] == [
        (number, "raw-command", marker[1]) for number, marker in markers if marker
    ]
    assert findings[0].problem.startswith("workflow.execute_activity() is a raw Temporal command")


def test_raw_command_does_not_prevent_worker_from_continuing_open_sagas():
    assert find_missing_compensations(raw_command_sagas.issue_every_command) == []
