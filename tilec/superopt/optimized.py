"""`optimize` and `load`, and the callable that they return."""

import math
import numbers
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from tilec import config
from tilec.errors import Error, LaunchError
from tilec.ops import operands
from tilec.ops.operands import Operand
from tilec.superopt import drawing, saved, tuning
from tilec.superopt.program import RESULT
from tilec.superopt.search import Findings, Progress, search
from tilec.superopt.source import module_source
from tilec.superopt.tracing import parameter_names, trace


class Optimized:
    """Call it as the function was called. It tunes once for each set of shapes, strides and types.

    `source`, `is_fused`, `report()` and `drawing()` describe the kernels for the latest of those.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._names = [view.array for view in findings.program.inputs]
        self._tunings: dict[Hashable, tuple[tuning.Tuning, str | None]] = {}
        self._latest: tuple[tuning.Tuning, str | None] | None = None

    def __call__(self, *arrays: Any) -> Any:
        steps, named = self._tuned(arrays).steps, dict(zip(self._names, arrays))
        for step in steps:
            step(named)
        return named[RESULT]

    def tune(self, *arrays: Any, timer: tuning.Timer | None = None) -> "Optimized":
        """Does now what a first call with such arrays would do.

        With a `timer` it tunes afresh. That gets each candidate, as a function of the arrays, and gives microseconds.
        """
        self._tuned(arrays, timer)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the proved graphs, which have no sizes."""
        saved.write(self._findings, Path(path))

    @property
    def source(self) -> str:
        return module_source(*(step.source for step in self._described()[0].steps))

    @property
    def is_fused(self) -> bool:
        return self._described()[0].is_fused

    def drawing(self) -> str:
        """A picture of the kernels, as SVG."""
        return drawing.draw([tiling for step in self._described()[0].steps for tiling in step.instance.tilings])

    def report(self) -> str:
        (chosen, why_not_timed), findings = self._described(), self._findings
        count = sum(len(step.launches) for step in chosen.steps)
        kernels, microseconds = f"{count} kernel{'s' * (count > 1)}", sum(step.microseconds for step in chosen.steps)
        verdict = f"fused into {kernels}" if chosen.is_fused else f"unfused, in {kernels}: nothing better was proved"
        if len(chosen.steps) == 1 and not chosen.is_fused:
            verdict = f"{kernels} for its one operator, with nothing to fuse"
        lines = [f"{findings.program.name}: {verdict}."]
        lines += ["The search ran out of time, so this is the best so far."] * (not findings.is_complete)
        if why_not_timed:
            lines.append(f"Ranked by the cost model and not timed, since {why_not_timed}.")
        else:
            lines.append(f"The fastest of {len(chosen.timed)} timed candidates, at {microseconds:.1f} µs.")
        for step in chosen.steps:
            operators = step.instance.graph.operators
            lines.append(f"  {step.result}: {operators} block operator{'s' * (operators != 1)}; {step.instance}")
        return "\n".join([*lines, "", str(findings.counts)])

    def _described(self) -> tuple[tuning.Tuning, str | None]:
        if self._latest is None:
            raise Error("it has no kernels until it has seen arrays: call it, or its tune(), first")
        return self._latest

    def _tuned(self, arrays: Sequence[Any], timer: tuning.Timer | None = None) -> tuning.Tuning:
        if len(arrays) != len(self._names):
            takes = f"{self._findings.program.name}() takes {len(self._names)} arrays ({', '.join(self._names)})"
            raise LaunchError(f"{takes}, not {len(arrays)}")
        inputs = tuple(map(operands.describe, self._names, arrays))
        key = inputs, config.backend(), config.target()
        if timer or key not in self._tunings:
            operands.check_together(operands.FLOATS, *inputs)
            named = dict(zip(self._names, arrays))
            reason = None if timer else tuning.why_not_timed(inputs, named)
            self._tunings[key] = tuning.tune(self._findings, inputs, named, not reason, timer), reason
        self._latest = latest = self._tunings[key]
        return latest[0]


def optimize(
    fn: Callable[..., Any], *examples: Any, seconds: float = 60, progress: Progress | None = None
) -> Optimized:
    """Searches for fused kernels that compute `fn`, and tunes them for the example arrays.

    After about `seconds` the search stops, and gives the best so far. `progress` is told of each stage.
    """
    return Optimized(find(fn, examples, seconds, progress)).tune(*examples)


def find(fn: Callable[..., Any], examples: Sequence[Any], seconds: float, progress: Progress | None) -> Findings:
    if not isinstance(seconds, numbers.Real) or not 0 <= seconds < math.inf:
        raise LaunchError(f"'seconds' must be a finite number that is not negative, not {seconds!r}")
    if not examples:
        raise LaunchError("optimize() needs an example of each array that the function takes")
    inputs: list[Operand] = list(map(operands.describe, parameter_names(fn, len(examples)), examples))
    operands.check_together(operands.FLOATS, *inputs)
    program = trace(fn, [each.shape for each in inputs])
    return search(program, inputs, seconds, progress or (lambda _: None))


def load(path: str | os.PathLike[str]) -> Optimized:
    """Opens a saved search. It needs neither egglog nor the function, and tunes at its first call."""
    return Optimized(saved.read(Path(path)))
