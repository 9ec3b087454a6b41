"""The figures of the runs, as Markdown, as JSON and as a plot. A speed-up is Triton's time over tilec's."""

import json
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.outside.runner import Run
from benchmarks.outside.trials import Measured
from tilec.compare.report import SHORTEST_MICROSECONDS, best_of_configs, speed_up, write_plot

VERSION = 1
SLOW = 0.9
_COLUMNS = {
    "kernels": "Kernels",
    "geometric_mean": "Geometric mean",
    "by_total_time": "By total time",
    "least": "Least",
    "slow": f"Under {SLOW}×",
    "least_of_any_shape": "Least of any shape",
    "compile_time": "Compile time over Triton's",
}
_RIVALS = {"the hints": ("hints",), "the best of its first three plans": ("model", "second", "third")}


def shapes_of(runs: Sequence[Run]) -> list[Measured]:
    """A row for each kernel and set of arguments that is long enough to time, at each compiler's best config."""
    return list(filter(_is_long, (row for run in runs for row in best_of_configs(run.launches))))


def kernels_of(runs: Sequence[Run]) -> list[Measured]:
    """Each kernel once, by the shape that takes Triton longest. The least speed-up comes first."""
    longest = {(row.module, row.kernel): row for row in sorted(shapes_of(runs), key=lambda row: row.triton_us)}
    return sorted(longest.values(), key=speed_up)


def figures(runs: Sequence[Run]) -> dict[str, Any]:
    launches = [launch for run in runs for launch in run.launches]
    packages = {name: [run for run in runs if run.package == name] for name in sorted({run.package for run in runs})}
    plans = {title: _model_against(rivals, launches) for title, rivals in _RIVALS.items()}
    return {
        "machine": {name: fact for run in runs for name, fact in run.machine.items()},
        "packages": {name: _speeds(own) for name, own in (packages | {"all": runs}).items() if shapes_of(own)},
        "outcomes": Counter(launch.outcome for launch in launches),
        "largest_difference": max((launch.difference or 0 for launch in launches), default=0),
        "plans": {title: _spread(ratios) for title, ratios in plans.items() if ratios},
    }


def markdown(runs: Sequence[Run]) -> str:
    found = figures(runs)
    counts = found["outcomes"]
    outcomes = ", ".join(f"{name}: {counts[name]}" for name in ("agrees", "differs", "refused", "not run"))
    speeds = [[name, *map(row.get, _COLUMNS)] for name, row in found["packages"].items()]
    plans = [[title, *row.values()] for title, row in found["plans"].items()]
    parts = [
        ", ".join(f"{name}: {fact}" for name, fact in found["machine"].items()),
        _table(["Speed-up over Triton", *_COLUMNS.values()], speeds),
        f"Launches: {counts.total()}, {outcomes}. The largest difference is {found['largest_difference']:.2%}.",
        _table(["Speed-up of the model's choice over", "Launches", "Geometric mean", "Least"], plans),
        "\n".join(_notes(runs)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def save(runs: Sequence[Run], stem: Path) -> None:
    record = {"version": VERSION, **figures(runs), "kernels": kernels_of(runs), "runs": [run._asdict() for run in runs]}
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1, default=vars))
    stem.with_suffix(".md").write_text(markdown(runs))


def plot(runs: Sequence[Run], path: Path) -> None:
    write_plot(path, kernels_of(runs), figures(runs)["machine"].get("card"))


def exit_status(runs: Sequence[Run]) -> int:
    is_wrong = any(launch.outcome in ("differs", "refused") for run in runs for launch in run.launches)
    return int(is_wrong or any(run.failure for run in runs))


def _is_long(launch: Measured) -> bool:
    return (launch.triton_us or 0) >= SHORTEST_MICROSECONDS


def _speeds(runs: Sequence[Run]) -> dict[str, Any]:
    kernels = kernels_of(runs)
    ratios = list(map(speed_up, kernels))
    compiles = [each.compile_seconds for run in runs for each in run.launches if "tilec" in each.compile_seconds]
    return {
        "kernels": len(kernels),
        "geometric_mean": statistics.geometric_mean(ratios),
        "by_total_time": sum(row.triton_us for row in kernels) / sum(row.tilec_us for row in kernels),
        "least": min(ratios),
        "slow": sum(ratio < SLOW for ratio in ratios),
        "least_of_any_shape": min(map(speed_up, shapes_of(runs))),
        "compile_time": sum(each["tilec"] for each in compiles) / sum(each["triton"] for each in compiles),
    }


def _model_against(rivals: Sequence[str], launches: Sequence[Measured]) -> list[float]:
    timed = [launch.plans_us for launch in filter(_is_long, launches) if launch.plans_us.keys() & rivals]
    return [min(times[plan] for plan in rivals if plan in times) / times["model"] for times in timed]


def _spread(ratios: Sequence[float]) -> dict[str, Any]:
    return {"launches": len(ratios), "geometric_mean": statistics.geometric_mean(ratios), "least": min(ratios)}


def _table(titles: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    lines = [titles, ["---", *["--:"] * (len(titles) - 1)], *cells] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _notes(runs: Sequence[Run]) -> Iterator[str]:
    def brief(text: str) -> str:
        return " ".join(text.split())[:240]

    for run in runs:
        if run.failure:
            yield f"- {run.program} failed: {brief(run.failure)}"
        for launch in run.launches:
            if launch.outcome != "agrees":
                yield f"- {run.program}, {launch.kernel}({launch.config}), {launch.outcome}: {brief(launch.note)}"
