"""Escapes user text for the Temporal UI, which renders details and summaries as Markdown."""

import re

_MAX_CODE_LENGTH = 300


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def format_code(text: str) -> str:
    """Return `text` as a code span. Escaping alone would not keep a URL from becoming a link."""
    text = "".join(char if char.isprintable() else " " for char in text).strip()
    text = _truncate_text(text, _MAX_CODE_LENGTH)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 or not text else f"`{text}`"


def escape_markdown(text: str) -> str:
    """Escape the Markdown syntax in `text`. URLs still become links."""
    return re.sub(r"[\\`*_\[\]<>#~|&]", r"\\\g<0>", text)
