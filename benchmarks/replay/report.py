"""The table of changed kernels, and the totals under it."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.replay.machine_code import Figures
from benchmarks.replay.results import Result

_HEADINGS = ("kernel", "registers", "spilled bytes", "shared bytes", "hot loop", "")
_MESSAGE_WIDTH = 200


@dataclass
class Row:
    name: str
    results: tuple[Result, Result]
    figures: tuple[Figures | None, Figures | None] = (None, None)

    @property
    def has_changed(self) -> bool:
        return not self.results[0].is_like(self.results[1])


def table(rows: Sequence[Row]) -> Iterator[str]:
    lines = [_HEADINGS, *map(_cells, rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines)]
    for name, *numbers, note in lines:
        aligned = (number.rjust(width) for number, width in zip(numbers, widths[1:]))
        yield "  ".join([name.ljust(widths[0]), *aligned, note]).rstrip()


def totals(rows: Sequence[Row], titles: Sequence[str], cached: int) -> Iterator[str]:
    yield f"{sum(row.has_changed for row in rows)} of {len(rows)} kernels changed from {titles[0]} to {titles[1]}."
    failures = collections.Counter(row.results[0].status for row in rows if not row.has_changed)
    if counts := [f"{count} {status}" for status, count in failures.items() if status != "compiled"]:
        yield f"On both sides: {', '.join(counts)}."
    compiled = [row.results for row in rows if all(result.code for result in row.results)]
    if compiled:
        before, after = (sum(result.seconds for result in side) for side in zip(*compiled))
        caveat = " Some times are from the cache; --fresh measures all side by side." * bool(cached)
        change = f"{before:.1f} s -> {after:.1f} s ({after / before - 1:+.1%})"
        yield f"CPU time from source to PTX, for the {len(compiled)} that both compile: {change}.{caveat}"


def _cells(row: Row) -> tuple[str, ...]:
    sides, notes = [], []
    for when, result, figures in zip(("before", "after"), row.results, row.figures):
        registers, spills, loop = figures[:3] if figures and not figures.failure else "---"
        sides.append((registers, spills, result.shared_bytes if result.code else "-", loop))
        if not result.code:
            notes.append(f"{result.status} {when}{_quoted(result.message)}")
        elif figures and figures.failure:
            notes.append(f"not assembled {when}{_quoted(figures.failure)}")
    if len(notes) == 2 and notes[0].replace(" before", " after", 1) == notes[1]:
        notes = [notes[0].replace(" before", "", 1)]
    numbers = (str(old) if old == new else f"{old} -> {new}" for old, new in zip(*sides))
    return row.name, *numbers, "; ".join(notes)


def _quoted(message: str) -> str:
    return f": {' '.join(message.split())[:_MESSAGE_WIDTH]}" if message else ""
