"""Tables that launches look things up in. They are plain dicts, for speed, and must not grow without end."""

from typing import Any, TypeVar

Value = TypeVar("Value")
_MOST_ENTRIES = 1024


def remember(table: dict[Any, Any], key: Any, value: Value) -> Value:
    if len(table) >= _MOST_ENTRIES:
        table.clear()
    table[key] = value
    return value
