"""Parsing of the project's Markdown pages. A `page` is a path relative to the repository root."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)


def parse_page(page):
    """Return the block-level Markdown tokens of `page`."""
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def read_code_blocks(page):
    """Return the fenced code blocks of `page`. A block's `info` is the text after its fence."""
    return [token for token in parse_page(page) if token.type == "fence"]


def parse_block_info(block):
    """Return the language of `block`, and the value of its `title="..."` or None."""
    language, _, title = block.info.strip().partition(" title=")
    return language, title.strip('"') or None


def read_links(page):
    """Return the URLs of the links and images of `page`."""
    children = [child for token in parse_page(page) for child in token.children or ()]
    return [url for child in children if (url := child.attrGet("href") or child.attrGet("src"))]


def extract_python_source(page, title=None):
    """Join the Python blocks of `page` that have `title` into one module.

    Each line keeps its line number, so that a traceback points into the page.
    """
    source = ""
    for block in read_code_blocks(page):
        if parse_block_info(block) == ("python", title):
            source += "\n" * (block.map[0] + 1 - source.count("\n")) + block.content
    return source
