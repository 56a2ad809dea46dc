"""The Python blocks of docs/how-to/testing.md, run as the tests of an unconfigured project."""

import textwrap

from tests.docs.pages import read_code_blocks
from tests.testkit.test_plugin import run_pytest


def join_code_blocks(language):
    return "\n\n".join(
        block.content
        for block in read_code_blocks("docs/how-to/testing.md")
        if block.info == language
    )


def test_documented_tests_pass(tmp_path):
    assert "5 passed in" in run_pytest(tmp_path, join_code_blocks("python"))


def test_documented_bug_produces_documented_failure_message(tmp_path):
    source = join_code_blocks("python")
    buggy_source = source.replace("holds[current().key] = 0", "holds.pop(current().key, None)")
    output = run_pytest(tmp_path, buggy_source, "-k", "every_fault", "--assert=plain")
    failure = output[output.rindex("E       AssertionError: explore found a failure") :]
    error_lines = [line[1:] for line in failure.splitlines() if line.startswith("E")]
    message = textwrap.dedent("\n".join(error_lines)).removeprefix("AssertionError: ")
    assert message.strip() == join_code_blocks("text").strip()
