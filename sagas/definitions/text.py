"""Escaping of untrusted text for terminals, logs and diagrams."""


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with each non-printable character as its escape sequence."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
