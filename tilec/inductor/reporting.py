"""The report: each GEMM that the backend met, who runs it, and why."""

import json
from dataclasses import asdict, dataclass, field

from tilec.inductor.torch_private import cached_counters

_PREFIX = "tilec report 1 "


@dataclass(frozen=True)
class Entry:
    gemm: str
    """The operator, its operands' type, and M×N×K. A size that varies has a ~."""
    runner: str
    """`"tilec"`; `"inductor"`; or `"aten"`, after a failure at run time."""
    schedule: str = ""
    fused: list[str] = field(default_factory=list)
    """The operators in its epilogue."""
    speedup: float | None = None
    """The time of ATen and a separate epilogue, over that of tilec's best. None if nothing was timed."""
    reason: str = ""
    """Why tilec does not run it, or does not fuse more."""
    microseconds: dict[str, float] = field(default_factory=dict)
    """The time of each candidate, of ATen and of the epilogue alone."""
    count: int = 1
    """How many GEMMs are like this."""

    def __str__(self) -> str:
        parts = [f"{self.runner} {self.schedule}".strip()]
        parts += [f"fused {' '.join(self.fused)}"] if self.fused else []
        parts += [f"{self.speedup:.2f}× ATen"] if self.speedup else ["not timed"] if self.runner == "tilec" else []
        parts += [self.reason] if self.reason else []
        return f"{self.count:3} × {self.gemm}: {'; '.join(parts)}"


@dataclass(frozen=True)
class Report:
    entries: list[Entry]

    @property
    def total(self) -> int:
        return sum(entry.count for entry in self.entries if entry.runner != "aten")

    @property
    def taken(self) -> int:
        """How many GEMMs tilec runs."""
        return sum(entry.count for entry in self.entries if entry.runner == "tilec")

    @property
    def won(self) -> int:
        """How many of those were timed, and so beat ATen."""
        return sum(entry.count for entry in self.entries if entry.runner == "tilec" and entry.speedup)

    def __str__(self) -> str:
        summary = f"tilec runs {self.taken} of {self.total} GEMMs, and won {self.won} by timing"
        return "\n".join([summary, *map(str, self.entries)])


def report(clear: bool = False) -> Report:
    """On the graphs of this process, those from Inductor's cache too. A backward graph counts once it has run."""
    counters = cached_counters()
    keys = [key for key in counters if key.startswith(_PREFIX)]
    entries = [Entry(**json.loads(key.removeprefix(_PREFIX)) | {"count": counters[key]}) for key in keys]
    for key in keys if clear else ():
        del counters[key]
    return Report(entries)


def record(entry: Entry) -> None:
    cached_counters()[_PREFIX + json.dumps(asdict(entry))] += 1


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
