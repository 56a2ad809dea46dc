"""Loads the literal stored data in `golden/`, which has one TOML file for each format version.

A table under `values` has `stored`, the exact JSON in a history. If that omits defaults, the table
also has `explicit`, the same value with every default written out.
"""

import tomllib
from pathlib import Path

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"


def load_section(section):
    """Return the entries of `section` from all golden files. No file may redefine an entry."""
    entries = {}
    for path in sorted(GOLDEN_DIRECTORY.glob("*.toml")):
        file_entries = tomllib.loads(path.read_text(encoding="utf-8")).get(section, {})
        duplicates = entries.keys() & file_entries.keys()
        assert not duplicates, f"{path.name} redefines {sorted(duplicates)} in [{section}]"
        entries |= file_entries
    return entries
