"""The report: each GEMM and generated kernel that the backend met, who runs it, and why."""

import json
from dataclasses import asdict, dataclass, field

from tilec.torch_private import GeneratedKernel, cached_counters

_PREFIX, _ATTENTION_PREFIX = "tilec report 1 ", "tilec attention 1 "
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
class Report:
    entries: list[Entry]
    kernels: list[Kernel] = field(default_factory=list)
    attention: list[Kernel] = field(default_factory=list)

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
        return "\n".join([summary, *map(str, self.entries), *attention, *generated * bool(self.kernels)])


def report(clear: bool = False) -> Report:
    """On the graphs of this process, those from Inductor's cache too. A backward graph counts once it has run."""
    counters = cached_counters()
    keys = [key for key in counters if key.startswith(_PREFIX)]
    entries = [Entry(**json.loads(key.removeprefix(_PREFIX)) | {"count": counters[key]}) for key in keys]
    flex_keys = [key for key in counters if key.startswith(_ATTENTION_PREFIX)]
    attention = [Kernel(**json.loads(key.removeprefix(_ATTENTION_PREFIX))) for key in flex_keys]
    for key in keys + flex_keys if clear else ():
        del counters[key]
    settled = [(kernel.name, kernel.chosen.reason) for kernel in _kernels.values() if kernel.chosen]
    if clear:
        _kernels.clear()
    kernels = [Kernel(name, "triton" if reason else "tilec", reason) for name, reason in settled]
    return Report(entries, kernels, attention)


def watch_kernel(kernel: GeneratedKernel) -> None:
    _kernels[id(kernel.tuner)] = kernel


def record(entry: Entry | Kernel) -> None:
    cached_counters()[(_PREFIX if isinstance(entry, Entry) else _ATTENTION_PREFIX) + json.dumps(asdict(entry))] += 1


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
