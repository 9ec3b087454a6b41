"""The results of a comparison: one row for each kernel and its arguments, as a table, as JSON and as a plot."""

import dataclasses
import io
import json
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilec.compare.trial import Result
from tilec.errors import StaticAssertionError
from tilec.runtime.cache.files import publish
from tilec.text import printable

FORMAT, VERSION = "tilec comparison", 1
SHORTEST_MICROSECONDS = 10
"""A shorter kernel's time is mostly that of launching it, so it is left out of the mean."""
_WORST_FIRST = "differs", "refused", "agrees", "not run"
_UNWRAPPED = 1000


def best_of_configs(results: Sequence[Result]) -> list[Result]:
    """Each compiler gets its own best config. One config that differs or is refused marks the kernel.

    A config that fails a `static_assert` does not, if another agrees: both autotuners skip it.
    """
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        groups.setdefault((result.module, result.kernel, result.arguments), []).append(result)
    rows = []
    for group in groups.values():
        if any(result.outcome == "agrees" for result in group):
            group = [result for result in group if not result.note.startswith(StaticAssertionError.__name__)]
        worst = min(group, key=lambda result: _WORST_FIRST.index(result.outcome))
        timed = [result for result in group if result.tilec_us]
        row = min(timed, key=lambda result: result.tilec_us or 0, default=worst)
        row = dataclasses.replace(row, triton_us=min((result.triton_us or 0 for result in timed), default=None))
        rows.append(
            row if worst.outcome == "agrees" else dataclasses.replace(row, outcome=worst.outcome, note=worst.note)
        )
    return sorted(rows, key=lambda row: (_WORST_FIRST.index(row.outcome), speed_up(row) or 0))


def speed_up(row: Result) -> float | None:
    return row.triton_us / row.tilec_us if row.triton_us and row.tilec_us else None


def summary(rows: Sequence[Result]) -> str:
    counts = [f"{count} {name}" for name in _WORST_FIRST if (count := sum(row.outcome == name for row in rows))]
    ratios = [ratio for row in rows if (ratio := speed_up(row)) and (row.triton_us or 0) >= SHORTEST_MICROSECONDS]
    if not ratios:
        return f"Kernels: {', '.join(counts)}."
    speeds = f"{statistics.geometric_mean(ratios):.2f}x Triton in the geometric mean, and {min(ratios):.2f}x at worst"
    return f"Kernels: {', '.join(counts)}. On the {len(ratios)} of {SHORTEST_MICROSECONDS} us or more: {speeds}."


def print_table(rows: Sequence[Result]) -> None:
    console, table = Console(), Table(box=None)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    for name in ("kernel", "results", "Triton, us", "tilec, us", "speed-up", "of memory", "of tensor cores", "note"):
        table.add_column(name, justify="left" if name in ("kernel", "results", "note") else "right", overflow="fold")
    for row in rows:
        ratio, times = speed_up(row), [f"{time:.1f}" if time else "" for time in (row.triton_us, row.tilec_us)]
        shares = [
            f"{bound / row.tilec_us:.0%}" if bound and row.tilec_us else ""
            for bound in (row.memory_bound_us, row.tensor_bound_us)
        ]
        note = "" if row.outcome == "agrees" and (ratio or 1) >= 1 else row.note.partition("\n")[0]
        cells = row.kernel, row.outcome, *times, f"{ratio:.2f}" if ratio else "", *shares, note
        table.add_row(*(Text(printable(cell)) for cell in cells))
    with console.capture() as captured:
        console.print(table)
    console.file.writelines(f"{line.rstrip()}\n" for line in [*captured.get().splitlines(), summary(rows)])


def write_json(path: Path, results: Sequence[Result], gpu: str | None) -> None:
    lists = {"kernels": best_of_configs(results), "launches": results}
    record = {"format": FORMAT, "version": VERSION, "gpu": gpu}
    text = json.dumps(record | {name: list(map(vars, rows)) for name, rows in lists.items()}, indent=1)
    publish(path, (text + os.linesep).encode())


def write_plot(path: Path, rows: Sequence[Result], gpu: str | None) -> None:
    from matplotlib.figure import Figure

    ratios = [(row.kernel, ratio) for row in rows if (ratio := speed_up(row))]
    figure = Figure((9, 1.2 + 0.22 * len(ratios)), layout="constrained")
    axes, places = figure.subplots(), range(len(ratios))
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for _, ratio in ratios]
    axes.barh(places, [ratio - 1 for _, ratio in ratios], left=1, color=colours)
    axes.set_yticks(places, [name[:60] for name, _ in ratios], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel=f"Triton's time over tilec's, on {gpu or 'no GPU'}", ylim=(-1, len(ratios)))
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower())
    publish(path, image.getvalue())
