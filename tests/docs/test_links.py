"""Links resolve, and every page is reachable from the README, the index and the site navigation."""

import re
import tomllib
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, parse_page, read_links

MANUAL_PATHS = set(ROOT.glob("docs/**/*.md"))


def read_anchors(page):
    """Return the ids that GitHub generates for the headings of `page`."""
    titles = [
        "".join(child.content for child in inline.children)
        for token, inline in pairwise(parse_page(page))
        if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def resolve_local_links(page):
    """Yield the absolute path and the fragment of each link of `page` that has no URL scheme."""
    for url in map(urlsplit, read_links(page)):
        if not url.scheme:
            path = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
            yield path.resolve(), url.fragment


def flatten_navigation(entries):
    """Yield the path of each page in `entries`, a `nav` list of zensical.toml."""
    for entry in entries:
        if isinstance(entry, str):
            yield ROOT / "docs" / entry
        else:
            yield from flatten_navigation(*entry.values())


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_to_existing_file_and_heading(page):
    broken_links = [
        f"{path}#{anchor}"
        for path, anchor in resolve_local_links(page)
        if not path.exists()
        or (anchor and path.suffix == ".md" and anchor not in read_anchors(path))
    ]
    assert not broken_links


@pytest.mark.parametrize("page", ["README.md", "docs/index.md"])
def test_table_of_contents_links_to_every_page(page):
    linked_paths = {path for path, _ in resolve_local_links(page)}
    assert MANUAL_PATHS - linked_paths - {ROOT / page} == set()


def test_site_navigation_lists_every_page():
    config = tomllib.loads((ROOT / "zensical.toml").read_text())
    assert set(flatten_navigation(config["project"]["nav"])) == MANUAL_PATHS
