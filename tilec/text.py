"""Shows a user's text in a message or a picture, without letting it act on whatever displays it."""

from collections.abc import Mapping
from typing import Any

_WIDEST_EXCERPT = 400


def printable(text: str) -> str:
    """Character for character, with U+FFFD for those that a terminal would obey or XML refuse. Newlines stay."""
    return "\n".join(line if line.isprintable() else "".join(map(_shown, line)) for line in text.split("\n"))


def _shown(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() or character == "\ufeff" else "\ufffd"


def abridged(message: str) -> str:
    """Printable, and without its middle if it quotes too much."""
    half = _WIDEST_EXCERPT // 2
    return printable(message if len(message) <= 2 * _WIDEST_EXCERPT else f"{message[:half]}...{message[-half:]}")


def line_and_column(text: str, position: int) -> tuple[int, int]:
    """Both count from 1."""
    return text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)


def underlined(line: str, start: int, width: int = 1) -> str:
    """Two indented lines, each after a newline: the line, or its part around `start`, and carets under the span."""
    if len(line) > _WIDEST_EXCERPT:
        first = max(start - _WIDEST_EXCERPT // 2, 0)
        before, after = "..." * (first > 0), "..." * (first + _WIDEST_EXCERPT < len(line))
        width = min(width, first + _WIDEST_EXCERPT - start)
        line, start = before + line[first : first + _WIDEST_EXCERPT] + after, start - first + len(before)
    return f"\n    {printable(line)}\n    {' ' * min(start, len(line))}{'^' * max(min(width, len(line)), 1)}"


def mistake_at(text: str, position: int, kind: str, cause: str) -> str:
    """The message for a mistake in a text that has no file, such as a layout or a signature."""
    line, column = line_and_column(text, position)
    excerpt = underlined(text.split("\n")[line - 1], column - 1)
    return f"malformed {kind} at line {line}, column {column}: {abridged(cause)}{excerpt}"


def syntax_mistake(text: str, error: Any, terminal_names: Mapping[str, str]) -> tuple[int, str]:
    """The position and the cause of one of lark's errors. `terminal_names` says what to call each kind of token."""
    if not hasattr(error, "token"):
        return error.pos_in_stream, f"unexpected character {error.char!r}"
    position = len(text.rstrip()) if error.token.type == "$END" else error.token.start_pos
    expected = " or ".join(name for terminal, name in terminal_names.items() if terminal in error.accepts)
    return position, f"expected {expected}" if expected else f"unexpected {str(error.token)!r}"
