"""Parsing of the error text that the Temporal SDK's Rust core returns for a failed replay."""

import re


def extract_failure_message(error_text: str) -> str:
    """Return the `message` field in `error_text`, or all of `error_text` if it has none.

    Core embeds the failure in the Rust `Debug` output of its own structures, and the SDK exposes
    only that string. The format is not a stable API; a test detects when an upgrade changes it.
    """
    match = re.search(r'message: "((?:[^"\\]|\\.)*)"', error_text)
    return re.sub(r"\\(['\"\\])", r"\1", match[1]) if match else error_text
