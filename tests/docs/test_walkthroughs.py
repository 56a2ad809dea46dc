"""Executes the code blocks of the tutorial and the examples in page order."""

import re

import pytest

from tests.docs.pages import ROOT, parse_block_info, read_code_blocks
from tests.docs.terminal import Terminal

EXAMPLES_PAGE = "docs/how-to/examples.md"


def apply_diff(path, diff):
    """Replace the `-` lines of `diff` with its `+` lines in the file at `path`."""
    old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", diff, re.MULTILINE)) for sign in "-+")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.timeout(400)
def test_tutorial_commands_print_documented_output(tmp_path):
    with Terminal(tmp_path) as terminal:
        for block in read_code_blocks("docs/tutorial.md"):
            match parse_block_info(block):
                case "python", str(filename):
                    with (tmp_path / filename).open("a") as file:
                        print(block.content, file=file)
                case "diff", str(filename):
                    apply_diff(tmp_path / filename, block.content)
                case "console", None:
                    terminal.run_block(block)
                case _:
                    assert block.info == "sh" and block.content.startswith("pip install")


def test_example_commands_print_documented_output(tmp_path):
    with Terminal(tmp_path, PYTHONPATH=str(ROOT), DATABASE_URL="") as terminal:
        for block in read_code_blocks(EXAMPLES_PAGE):
            if block.info == "console":
                terminal.run_block(block)


@pytest.mark.parametrize(
    "block",
    [block for block in read_code_blocks(EXAMPLES_PAGE) if block.info.startswith("python")],
    ids=lambda block: parse_block_info(block)[1],
)
def test_example_excerpt_matches_source_file(block):
    _, filename = parse_block_info(block)
    assert block.content in (ROOT / filename).read_text()
