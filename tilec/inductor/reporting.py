"""The report: each GEMM, searched region and generated kernel that the backend met, who runs it, and why."""

import json
import warnings
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tilec.torch_private import GeneratedKernel, cached_counters

_kernels: dict[int, GeneratedKernel] = {}
"""One config of each, by its tuner."""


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
class Kernel:
    """One that Inductor generated, or a FlexAttention."""

    name: str
    runner: str
    """`"tilec"`; or else `"triton"` for a generated kernel, and `"inductor"` for attention that keeps its template."""
    reason: str = ""


@dataclass(frozen=True)
class Searched:
    """A region for the superoptimizer, or several that share a value and so are taken together or not at all."""

    gemms: str
    runner: str
    """`"tilec"`; `"inductor"`, if it stays as it is; or `"aten"`, after a failure at run time."""
    operations: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    """The sizes of the searched kernels, for each region."""
    speedup: float | None = None
    """Its time as it is, over that of the searched kernels. None if nothing was timed."""
    reason: str = ""
    """Why it stays as it is."""
    microseconds: dict[str, float] = field(default_factory=dict)
    count: int = 1

    def __str__(self) -> str:
        parts = [f"tilec [{'] ['.join(self.kernels)}]" if self.runner == "tilec" else self.reason]
        parts += [f"{self.speedup:.2f}× as it was"] if self.speedup else ["not timed"] * (self.runner == "tilec")
        operations = f" ({' '.join(self.operations)})" * bool(self.operations)
        return f"{self.count:3} × {self.gemms}{operations}: {'; '.join(parts)}"


_PREFIXES = {Entry: "tilec report 1 ", Kernel: "tilec attention 1 ", Searched: "tilec region 1 "}


@dataclass(frozen=True)
class Report:
    entries: list[Entry]
    kernels: list[Kernel] = field(default_factory=list)
    attention: list[Kernel] = field(default_factory=list)
    regions: list[Searched] = field(default_factory=list)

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
        left = [f"    {kernel.name}: triton; {kernel.reason}" for kernel in self.kernels if kernel.runner != "tilec"]
        generated = [f"tilec runs {len(self.kernels) - len(left)} of {len(self.kernels)} generated kernels", *left]
        attention = [f"{each.name}: {'; '.join(filter(None, (each.runner, each.reason)))}" for each in self.attention]
        counts = [sum(each.count for each in self.regions if each.runner == runner) for runner in ("tilec", "inductor")]
        regions = [f"the search takes {counts[0]} of {sum(counts)} regions", *map(str, self.regions)]
        rest = [*regions * bool(self.regions), *attention, *generated * bool(self.kernels)]
        return "\n".join([summary, *map(str, self.entries), *rest])


def report(clear: bool = False) -> Report:
    """On the graphs of this process, those from Inductor's cache too. A backward graph counts once it has run."""
    entries = [replace(Entry(**fields), count=count) for fields, count in _recorded(Entry, clear)]
    regions = [replace(Searched(**fields), count=count) for fields, count in _recorded(Searched, clear)]
    attention = [Kernel(**fields) for fields, _ in _recorded(Kernel, clear)]
    settled = [(kernel.name, kernel.chosen.reason) for kernel in _kernels.values() if kernel.chosen]
    if clear:
        _kernels.clear()
    kernels = [Kernel(name, "triton" if reason else "tilec", reason) for name, reason in settled]
    return Report(entries, kernels, attention, regions)


def _recorded(kind: type, clear: bool) -> list[tuple[dict[str, Any], int]]:
    counters, prefix = cached_counters(), _PREFIXES[kind]
    counts = {key: count for key, count in counters.items() if key.startswith(prefix)}
    for key in counts if clear else ():
        del counters[key]
    return [(json.loads(key.removeprefix(prefix)), count) for key, count in counts.items()]


def watch_kernel(kernel: GeneratedKernel) -> None:
    _kernels[id(kernel.tuner)] = kernel


def record(entry: Entry | Kernel | Searched) -> None:
    cached_counters()[_PREFIXES[type(entry)] + json.dumps(asdict(entry))] += 1


def record_fallback(kind: type[Entry | Searched], name: str, error: Exception) -> None:
    """ATen runs a GEMM or a region, after the graph was compiled for tilec to."""
    reason = f"its kernel failed to compile or load at run time: {first_line(error)}"
    record(kind(name, "aten", reason=reason))
    warnings.warn(f"tilec leaves {name} to ATen, since {reason}", RuntimeWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
