"""Chooses who runs each GEMM, from timings that are made now or were saved."""

import contextlib
import math
import threading
from collections.abc import Collection
from typing import NamedTuple

import torch

from tilec import config
from tilec.errors import KernelFault
from tilec.inductor import contest as contests
from tilec.inductor import kernels
from tilec.inductor.contest import ATEN, EPILOGUE, Candidate, Contest
from tilec.inductor.reporting import first_line
from tilec.runtime import driver, tunings
from tilec.runtime.fingerprint import fingerprint
from tilec.runtime.workers import compile_all

_MARGIN = 1.01
"""Closer than this is a tie, which goes to ATen."""
_NEAR = 1.02
"""Timed alone, candidates this close change places from run to run, so the model's order decides among them."""
_timing = threading.Lock()


class Timings(NamedTuple):
    microseconds: dict[str, float]
    fault: str = ""
    """The first reason why a candidate is not among them."""


class Choice(NamedTuple):
    candidate: Candidate | None
    """None leaves the GEMM to Inductor."""
    speedup: float | None = None
    reason: str = ""


_known: dict[Contest, Timings] = {}


def time_all(wanted: Collection[Contest]) -> dict[Contest, Timings]:
    """The kernels of all that are new are compiled at once."""
    with _timing:
        # A second round takes the variants that a launch turns out to need. An error comes up again in its contest.
        with contextlib.suppress(Exception):
            new = [contest for contest in dict.fromkeys(wanted) if not _recall(contest)]
            while compile_all([draft for contest in new for draft in contests.drafts(contest)]):
                pass
        return {contest: _timings_of(contest) for contest in dict.fromkeys(wanted)}


def _timings_of(contest: Contest) -> Timings:
    try:
        if not _recall(contest):
            microseconds, faults = contests.run(contest)
            _known[contest] = Timings(microseconds, *faults[:1])
            if not faults:  # A fault may pass, as a lack of memory does.
                _save(contest, microseconds)
    except KernelFault:
        raise  # CUDA is lost to the process, so there is nothing to fall back on.
    except Exception as error:
        return Timings({}, f"it could not be timed: {first_line(error)}")
    return _known[contest]


def choose(contest: Contest, timings: Timings, epilogue_share: float, may_fuse: bool = True) -> Choice:
    """An unfused GEMM is charged `epilogue_share` of the time that its epilogue takes alone."""
    times = timings.microseconds
    separate = times.get(EPILOGUE, 0.0) * epilogue_share
    totals = {
        candidate: times[str(candidate)] + (0.0 if candidate.is_fused else separate)
        for candidate in contest.candidates()
        if str(candidate) in times and (may_fuse or not candidate.is_fused)
    }
    if not totals:
        return Choice(None, reason=timings.fault)
    best = min(totals, key=totals.__getitem__)
    speedup = (times[ATEN] + separate) / totals[best]
    if speedup < _MARGIN:
        return Choice(None, speedup, "; ".join(filter(None, [f"tilec's best, {best}, is no faster", timings.fault])))
    near = totals[best] * min(_NEAR, speedup / _MARGIN)
    best = next(candidate for candidate, total in totals.items() if total <= near)
    return Choice(best, (times[ATEN] + separate) / totals[best], timings.fault)


def _recall(contest: Contest) -> bool:
    """Whether its timings are known, in this process or from the disk."""
    if contest in _known:
        return True
    saved = tunings.saved().get(_gpu_name(contest), {}).get(_label(contest))
    times = saved.get("microseconds", {}) if saved else {}
    if ATEN in times and all(0 < time < math.inf for time in times.values()):
        _known[contest] = Timings(times)
    return contest in _known


def _save(contest: Contest, microseconds: dict[str, float]) -> None:
    if config.cache_dir() is None:
        return
    names, product = [ATEN, *map(str, contest.candidates())], contest.bare.product
    shapes = " by ".join(str(contest.layouts[place].shape) for place in (product.a, product.b))
    choice = choose(contest, Timings(microseconds), 1.0)
    winner = str(choice.candidate or ATEN)
    summary = f"torch.compile, {contest.bare.aten.operator} of {shapes}: {winner}"
    tuning = tunings.Tuning(index=names.index(winner), summary=summary, microseconds=microseconds)
    with contextlib.suppress(OSError):
        tunings.add({_gpu_name(contest): {_label(contest): tuning}})


def _label(contest: Contest) -> str:
    described = repr((contest.bare, contest.fused, contest.layouts, contest.candidates()))
    return fingerprint(described, kernels.multiply, str(torch.__version__), config.target(), with_places=False)


def _gpu_name(contest: Contest) -> str:
    return driver.device(contest.device.index).name()
