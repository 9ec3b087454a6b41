"""A part sends each result as soon as it has it, so a later failure does not lose it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness.report import Row
from benchmarks.harness.worker import describe, tell


def emit(case: str, unit: str, tilec: float, triton: float | None = None, **details: Any) -> None:
    """The `details`, such as a `note`, join tilec's result."""
    peers = {"tilec": {"value": tilec, "failed": {}, **details}}
    tell(Row("", case, unit, peers if triton is None else peers | {"triton": {"value": triton, "failed": {}}}))


def failure_row(case: str, reason: str) -> Row:
    return Row("", case, "", {"tilec": {"failed": {"": reason}}})


@contextmanager
def surviving(case: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        tell(failure_row(case, describe(error)))


def resident_megabytes() -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(line.split()[1]) / 1024
