"""Turns results, as they are in the JSON file, into Markdown tables and a plot."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
_COLOURS = {"tilec": "#d1495b", "tilec-no-tma": "#eaa9b1", "triton": "#00798c", "triton-descriptors": "#7fc4ce"}
_LIBRARY_COLOUR, _COPY_COLOUR = "#edae49", "#9aa0a6"


def markdown(results: dict[str, Any]) -> str:
    lines = [", ".join(f"{name}: {value}" for name, value in results["machine"].items())]
    for suite, rows in _by_suite(results):
        lines += ["", f"### {suite}, {rows[0]['unit']}", "", *_table(rows)]
        if notes := list(_notes(rows)):
            lines += ["", *notes]
    return "\n".join(lines) + "\n"


def one_line(row: Row) -> str:
    figures = ", ".join(f"{peer} {_figure(result.get('value'))}" for peer, result in row["peers"].items())
    return f"{row['suite']}, {row['case']}: {figures} {row['unit']}"


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    suites = _by_suite(results)
    figure = Figure(figsize=(10, 2.8 * len(suites) + 0.4), layout="constrained")
    figure.suptitle(results["machine"].get("card", ""))
    for axes, (suite, rows) in zip(figure.subplots(len(suites), squeeze=False).flat, suites):
        peers = list(rows[0]["peers"])
        width = 0.8 / len(peers)
        for index, peer in enumerate(peers):
            places = [case + (index - (len(peers) - 1) / 2) * width for case in range(len(rows))]
            values = [row["peers"][peer].get("value", 0) for row in rows]
            colour = _COLOURS.get(peer, _COPY_COLOUR if peer == "copy" else _LIBRARY_COLOUR)
            bars = axes.bar(places, values, width, label=peer, color=colour)
            axes.bar_label(bars, [_figure(value or None) for value in values], fontsize=7 if len(rows) < 6 else 5.5)
        axes.set_xticks(range(len(rows)), [row["case"] for row in rows], fontsize=8)
        axes.set(title=suite + (" (lower is better)" if suite == "compile" else ""), ylabel=rows[0]["unit"])
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=120)


def _by_suite(results: dict[str, Any]) -> list[tuple[str, list[Row]]]:
    return [(suite, list(rows)) for suite, rows in itertools.groupby(results["rows"], lambda row: row["suite"])]


def _figure(value: float | None) -> str:
    return "failed" if value is None else f"{value:.0f}" if value >= 20 else f"{value:.2f}"


def _table(rows: Sequence[Row]) -> list[str]:
    peers = list(rows[0]["peers"])
    columns = {peer: [row["peers"][peer].get("value") for row in rows] for peer in peers}
    for peer in [peer for peer in peers if "tilec" in peers and not peer.startswith("tilec")]:
        columns[f"tilec / {peer}"] = [a / b if a and b else None for a, b in zip(columns["tilec"], columns[peer])]
    cells = {"case": [*(row["case"] for row in rows), "geometric mean"]}
    for name, values in columns.items():
        cells[name] = [*map(_figure, values), _figure(statistics.geometric_mean(values)) if all(values) else ""]
    for peer in [peer for peer in ("tilec", "triton") if peer in peers]:
        results = [row["peers"][peer] for row in rows]
        if rows[0]["suite"] == "compile":
            cells[f"{peer} start-up, s"] = [*(_figure(result.get("startup_seconds")) for result in results), ""]
            cells[f"{peer} peak, MB"] = [*(_figure(result.get("peak_megabytes")) for result in results), ""]
        else:
            cells[f"{peer}'s best"] = [*(result.get("config", "") for result in results), ""]
    widths = [max(map(len, [name, *column])) for name, column in cells.items()]
    lines = [list(cells), ["-" * width for width in widths], *zip(*cells.values())]
    return ["| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |" for line in lines]


def _notes(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if facts := row["peers"].get("tilec", {}).get("kernel"):
            hgmma = {True: "HGMMA in the SASS, ", False: "no HGMMA in the SASS, ", None: ""}[facts["hgmma"]]
            yield (
                f"- {row['case']}, tilec: {hgmma}{facts['spill_bytes']} bytes spilled, {facts['registers']} registers, "
                f"{facts['threads']} threads, {facts['shared_bytes']} shared bytes, "
                f"{facts['tensor_maps']} tensor maps, clusters of {facts['cluster']}"
                f"{', persistent' * facts['persistent']}"
            )
    places: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for peer, result in row["peers"].items():
            for label, reason in result["failed"].items():
                brief = " ".join(reason.split())[:240]
                places.setdefault((peer, brief), []).append(f"{row['case']} at {label}")
    for (peer, reason), where in places.items():
        yield f"- {peer} did not run {where[0]}{f' and {len(where) - 1} more' * (len(where) > 1)}: {reason}"
