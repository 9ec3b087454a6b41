"""Prints results as they come, and writes them as JSON, as Markdown tables and as a plot."""

import argparse
import json
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.check import WRONG

VERSION = 2
Results = dict[str, Any]
"""As in the JSON file."""
_COLOURS = {"tilec": "#d1495b", "tilec-no-tma": "#eaa9b1", "triton": "#00798c", "triton-descriptors": "#7fc4ce"}
_COLOURS["triton-expert"] = _COLOURS["triton-descriptors"]
_LIBRARY_COLOUR, _COPY_COLOUR = "#edae49", "#9aa0a6"


class Row(NamedTuple):
    suite: str
    case: str
    unit: str
    peers: dict[str, dict[str, Any]]
    """Each has `failed`, a reason by the label of a candidate. It may have its figure as `value`, the figures that it
    `tried`, more `columns` for the table, a `note` to go below it, and anything else for the JSON file."""
    machine: Mapping[str, Any] = {}


def add_output_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="DIR")


def record(rows: Iterable[Row], stem: Path, *, speed_ups: bool = False, verbose: bool = False) -> Results:
    """Writes `stem`.json and `stem`.md. A ratio is tilec's figure over a peer's, or for `speed_ups` the inverse."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    results, start = {"version": VERSION, "speed_ups": speed_ups, "machine": {}, "rows": []}, time.monotonic()
    for row in rows:
        results["rows"].append(saved := row._asdict())
        results["machine"] |= saved.pop("machine")
        # After each row, so that a run cut short leaves what it had.
        stem.with_suffix(".json").write_text(json.dumps(results, indent=1))
        stem.with_suffix(".md").write_text(markdown(results))
        figures = ", ".join(f"{peer} {_cell(saved, peer)}" for peer in row.peers)
        print(f"[{time.monotonic() - start:3.0f} s] {row.suite}, {row.case}: {figures} {row.unit}", flush=True)
        for peer, result in row.peers.items():
            if verbose and result.get("tried"):
                print(f"    {peer}:", "; ".join(f"{label}: {value:.4g}" for label, value in result["tried"].items()))
    print(f"\n{markdown(results)}")
    return results


def exit_status(results: Results) -> int:
    """1 if a peer has no figure, or any candidate was wrong. A config that does not fit is no failure."""
    peers = [result for row in results["rows"] for result in row["peers"].values()]
    is_wrong = any(WRONG in reason for result in peers for reason in result["failed"].values())
    return int(is_wrong or not all("value" in result for result in peers))


def markdown(results: Results) -> str:
    lines = [", ".join(f"{name}: {value}" for name, value in results["machine"].items())]
    for (suite, unit), rows in _tables(results).items():
        lines += ["", f"### {', '.join(filter(None, (suite, unit)))}", "", *_table(rows, results.get("speed_ups"))]
        if notes := list(_notes(rows)):
            lines += ["", *notes]
    return "\n".join(lines) + "\n"


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    suites = _tables(results)
    figure = Figure(figsize=(10, 2.8 * len(suites) + 0.4), layout="constrained")
    figure.suptitle(results["machine"].get("card", ""))
    for axes, ((suite, unit), rows) in zip(figure.subplots(len(suites), squeeze=False).flat, suites.items()):
        peers = _peers(rows)
        width = 0.8 / len(peers)
        for index, peer in enumerate(peers):
            places = [case + (index - (len(peers) - 1) / 2) * width for case in range(len(rows))]
            values = [_value(row, peer) or 0 for row in rows]
            colour = _COLOURS.get(peer, _COPY_COLOUR if peer == "copy" else _LIBRARY_COLOUR)
            bars = axes.bar(places, values, width, label=peer, color=colour)
            axes.bar_label(bars, [_cell(row, peer) for row in rows], fontsize=7 if len(rows) < 6 else 5.5)
        axes.set_xticks(range(len(rows)), [row["case"] for row in rows], fontsize=8)
        axes.set(title=suite + (" (lower is better)" if suite == "compile" else ""), ylabel=unit)
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=120)


def _tables(results: Results) -> dict[tuple[str, str], list[dict[str, Any]]]:
    tables: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in results["rows"]:
        tables.setdefault((row["suite"], row["unit"]), []).append(row)
    return tables


def _peers(rows: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(peer for row in rows for peer in row["peers"]))


def _value(row: dict[str, Any], peer: str) -> float | None:
    return row["peers"].get(peer, {}).get("value")


def _cell(row: dict[str, Any], peer: str) -> str:
    return _figure(_value(row, peer), row["unit"]) or "failed" * (peer in row["peers"])


def _figure(value: float | None, unit: str) -> str:
    """A ratio has no unit."""
    if value is None:
        return ""
    return f"{value:.{2 if not unit else 3 if value < 1 else 2 if value < 20 else 0 if unit.endswith('/s') else 1}f}"


def _table(rows: Sequence[dict[str, Any]], speed_ups: bool) -> list[str]:
    def mean(values: Sequence[float | None], unit: str) -> str:
        return _figure(statistics.geometric_mean(values), unit) if all((value or 0) > 0 for value in values) else ""

    peers = _peers(rows)
    values = {peer: [_value(row, peer) for row in rows] for peer in peers}
    cells = {"case": [*(row["case"] for row in rows), "geometric mean"]}
    cells |= {peer: [*(_cell(row, peer) for row in rows), mean(values[peer], rows[0]["unit"])] for peer in peers}
    for peer in [peer for peer in peers if "tilec" in peers and not peer.startswith("tilec")]:
        over, under = (peer, "tilec") if speed_ups else ("tilec", peer)
        ratios = [a / b if a and b else None for a, b in zip(values[over], values[under])]
        cells[f"{over} / {under}"] = [*(_figure(ratio, "") for ratio in ratios), mean(ratios, "")]
    for place, row in enumerate(rows):
        for peer, result in row["peers"].items():
            best = {"best": result["config"]} if "config" in result and peer in ("tilec", "triton") else {}
            for title, text in (best | result.get("columns", {})).items():
                cells.setdefault(f"{peer}'s {title}", [""] * (len(rows) + 1))[place] = text
    widths = [max(map(len, [name, *column])) for name, column in cells.items()]
    lines = [list(cells), ["-" * width for width in widths], *zip(*cells.values())]
    return [
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |"
        for line in (lines if len(rows) > 1 else lines[:-1])
    ]


def _notes(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    places: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for peer, result in row["peers"].items():
            if result.get("note"):
                yield f"- {row['case']}, {peer}: {result['note']}"
            for label, reason in result["failed"].items():
                brief = " ".join(reason.split())[:240]
                places.setdefault((peer, brief), []).append(f"{row['case']}{f' at {label}' * bool(label)}")
    for (peer, reason), where in places.items():
        yield f"- {peer} did not run {where[0]}{f' and {len(where) - 1} more' * (len(where) > 1)}: {reason}"
