"""Construction and shell quoting of the commands that are suggested to an operator."""

import shlex
from collections.abc import Iterable


def format_operator_command(
    verb: str, target: str, *options: str, arguments: tuple[str, ...] = ()
) -> str:
    """Return a `sagas` command line that is safe to paste into a shell.

    Args:
        verb: The command name, such as `retry`.
        target: The first positional argument, usually a saga id. If it starts with a dash, it is
            placed after the options and `--`, as in `sagas retry --call 2 -- -id`.
        *options: The options and their values, such as `"--call", "2"`.
        arguments: The positional arguments that follow `target`.
    """
    if target.startswith("-"):
        return join_shell_words(["sagas", verb, *options, "--", target, *arguments])
    return join_shell_words(["sagas", verb, target, *arguments, *options])


def join_shell_words(words: Iterable[str]) -> str:
    """Quote and join `words` like `shlex.join`, but escape non-printable characters."""
    return " ".join(map(_quote_word, words))


def _quote_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # Only ANSI-C quoting can represent a control character without writing it to the terminal.
    escaped = (f"\\x{byte:02x}" if _should_escape(byte) else chr(byte) for byte in word.encode())
    return f"$'{''.join(escaped)}'"


def _should_escape(byte: int) -> bool:
    return not 32 <= byte < 127 or chr(byte) in "\\'!"
