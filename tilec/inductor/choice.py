"""Chooses who runs each GEMM, from timings that are made now or were saved."""

import contextlib
import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from tilec import config
from tilec.errors import KernelFault
from tilec.inductor import kernels
from tilec.inductor.problem import ATEN, EPILOGUE, Candidate, Problem, drafts, measure
from tilec.inductor.reporting import first_line
from tilec.runtime import driver
from tilec.runtime.cache.fingerprint import fingerprint
from tilec.tuning import results, tuner

MARGIN = 1.01
"""ATen keeps a GEMM unless tilec is this many times as fast."""
_TIE = 1.02
"""Candidates this close change places from run to run, so the cost model's order decides among them."""


class Timings(NamedTuple):
    microseconds: dict[str, float]
    fault: str = ""
    """The first reason why a candidate is not among them."""


class Choice(NamedTuple):
    candidate: Candidate | None
    """None leaves the GEMM to Inductor."""
    speedup: float | None = None
    reason: str = ""


_known: dict[Problem, Timings] = {}


def time_all(wanted: Collection[Problem]) -> dict[Problem, Timings]:
    """The timings of each problem. The kernels of all those not yet timed are compiled at once."""
    with tuner.lock:
        with contextlib.suppress(Exception):  # The error comes up again when its problem is measured.
            new = [problem for problem in dict.fromkeys(wanted) if not _recall(problem)]
            tuner.compile_ahead(lambda: [draft for problem in new for draft in drafts(problem)])
        return {problem: _timings_of(problem) for problem in dict.fromkeys(wanted)}


def _timings_of(problem: Problem) -> Timings:
    try:
        if not _recall(problem):
            microseconds, faults = measure(problem)
            _known[problem] = Timings(microseconds, *faults[:1])
            if not faults:  # A fault may be temporary, as a lack of memory is.
                _save(problem, microseconds)
    except KernelFault:
        raise  # CUDA is lost to the process, so there is nothing to fall back on.
    except Exception as error:
        return Timings({}, f"it could not be timed: {first_line(error)}")
    return _known[problem]


def choose(problem: Problem, timings: Timings, epilogue_share: float, may_fuse: bool = True) -> Choice:
    """An unfused GEMM is charged `epilogue_share` of the time that its epilogue takes alone."""
    times = timings.microseconds
    separate = times.get(EPILOGUE, 0.0) * epilogue_share
    totals = {
        candidate: times[str(candidate)] + (0.0 if candidate.is_fused else separate)
        for candidate in problem.candidates()
        if str(candidate) in times and (may_fuse or not candidate.is_fused)
    }
    if not totals:
        return Choice(None, reason=timings.fault)
    best = tuner.fastest(totals)
    speedup = (times[ATEN] + separate) / totals[best]
    if speedup < MARGIN:
        return Choice(None, speedup, "; ".join(filter(None, [f"tilec's best, {best}, is no faster", timings.fault])))
    best = tuner.fastest(totals, tie=min(_TIE, speedup / MARGIN))
    return Choice(best, (times[ATEN] + separate) / totals[best], timings.fault)


def _recall(problem: Problem) -> bool:
    """Whether its timings are known, in this process or from the disk."""
    if problem in _known:
        return True
    saved = results.recall(_gpu_name(problem), _label(problem))
    times = saved.get("microseconds", {}) if saved else {}
    if ATEN in times and all(0 < time < math.inf for time in times.values()):
        _known[problem] = Timings(times)
    return problem in _known


def _save(problem: Problem, microseconds: dict[str, float]) -> None:
    names, product = [ATEN, *map(str, problem.candidates())], problem.bare.product
    shapes = " by ".join(str(problem.layouts[place].shape) for place in (product.a, product.b))
    choice = choose(problem, Timings(microseconds), 1.0)
    winner = str(choice.candidate or ATEN)
    summary = f"torch.compile, {problem.bare.aten.operator} of {shapes}: {winner}"
    tuning = results.Tuning(index=names.index(winner), summary=summary, microseconds=microseconds)
    results.remember(_gpu_name(problem), _label(problem), tuning)


def _label(problem: Problem) -> str:
    described = repr((problem.bare, problem.fused, problem.layouts, problem.candidates()))
    return fingerprint(described, kernels.multiply, str(torch.__version__), config.target(), with_places=False)


def _gpu_name(problem: Problem) -> str:
    return driver.device(problem.device.index).name()
