"""Remembers what was found out about the IR, until the IR changes.

Only tilec's own passes tell it of their edits, by way of `Op` and `rewrite`. So it is on only while those run, and
lasts from one to the next.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Found = TypeVar("Found")

_known: dict[Hashable, Any] = {}
_is_on = False

note_edit = _known.clear


def cached(analyse: Callable[..., Found], *subject: Hashable) -> Found:
    """`analyse(*subject)`, which must not change the IR. Callers share the result, and must not change that either."""
    key = analyse, *subject
    if key in _known:
        found: Found = _known[key]
        return found
    found = analyse(*subject)
    if _is_on:
        _known[key] = found
    return found


@contextmanager
def caching(is_on: bool = True) -> Iterator[None]:
    """What is known outside is set aside meanwhile, so after an edit inside, call `note_edit` outside."""
    global _is_on
    was_on, outside, _is_on = _is_on, dict(_known), is_on
    note_edit()
    try:
        yield
    finally:
        _is_on = was_on
        note_edit()
        _known.update(outside)
