"""A part prints each result as soon as it has it, so a later failure does not lose it."""

import json
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PREFIX = "row: "


def emit(case: str, unit: str, tilec: float, triton: float | None = None, note: str = "", **details: Any) -> None:
    row = {"case": case, "unit": unit, "tilec": tilec, "triton": triton, "note": note, **details}
    print(PREFIX + json.dumps(row), flush=True)


@contextmanager
def surviving(case: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        print(PREFIX + json.dumps({"case": case, "failed": f"{type(error).__name__}: {error}"[:300]}), flush=True)


def markdown(rows: Sequence[dict[str, Any]]) -> str:
    lines = ["| Case | Unit | tilec | Triton | Ratio | |", "|---|---|---|---|---|---|"]
    for row in rows:
        if "failed" in row:
            cells = [row["case"], "", "", "", "", "FAILED: " + " ".join(row["failed"].split())]
        else:
            ours, theirs = row["tilec"], row["triton"]
            compared = [f"{theirs:.3g}", f"{ours / theirs:.2f}"] if theirs else ["", ""]
            cells = [row["case"], row["unit"], f"{ours:.3g}", *compared, row["note"]]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def resident_megabytes() -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(line.split()[1]) / 1024
