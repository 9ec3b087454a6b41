"""The steps of all tuning: compile the candidates at once, try each, time the rest side by side, and pick one.

`autotune`, the backend of `torch.compile` and the superoptimizer differ only in their candidates.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from tilec import forks
from tilec.backend.compiler import CompiledKernel
from tilec.errors import OutOfResources, detached
from tilec.tuning.progress import progress
from tilec.tuning.timer import Call, Key, time_side_by_side
from tilec.tuning.workers import compile_all

lock = forks.Lock()
"""Held while timing, since two threads would spoil each other's timings."""


def compile_ahead(drafts: Callable[[], Iterable[CompiledKernel]]) -> None:
    """Asks again after each batch: a kernel that cannot serve its launch, as with an odd grid, has a fallback."""
    while compile_all(drafts()):
        pass


def measure(
    calls: Mapping[Key, Call],
    *,
    check: Callable[[Key], Any] | None = None,
    timer: Callable[[Key], float] | None = None,
    unfit: tuple[type[Exception], ...] = (OutOfResources,),
    rounds: int = 3,
    title: str = "Timing",
    **timing: Any,
) -> tuple[dict[Key, float], dict[Key, Exception]]:
    """The median milliseconds of each candidate that works, and the `unfit` error of each other one.

    A candidate is first tried by `check`, or by calling it: only the driver knows whether its registers fit. A user's
    `timer` takes the place of both the trial and the timing. `timing` has keywords of `time_side_by_side`.
    """
    trial = timer or check or (lambda key: calls[key]())
    tried, faults = {}, {}
    with lock:
        with progress(title, len(calls) if timer else 0) as advance:
            for key in calls:
                try:
                    tried[key] = trial(key)
                except unfit as fault:
                    faults[key] = detached(fault)
                advance()
        if timer or not tried:
            return tried, faults
        runs = time_side_by_side({key: calls[key] for key in tried}, rounds=rounds, title=title, **timing)
    return {key: statistics.median(times) for key, times in runs.items()}, faults


def fastest(times: Mapping[Key, float], tie: float = 1) -> Key:
    """The first that takes at most `tie` times as long as the best, so the order of `times` breaks ties."""
    best = min(times.values())
    return next(key for key, time in times.items() if time <= max(best, best * tie))


def places_within_kinds(ranked: Iterable[Key], kind_of: Callable[[Key], Hashable]) -> dict[Key, int]:
    """0 for the first of each kind, 1 for the second, and so on.

    A shortlist sorted by this is varied, which it needs to be since a cost model errs most between kinds.
    """
    seen, places = Counter[Hashable](), {}
    for candidate in ranked:
        places[candidate] = seen[kind := kind_of(candidate)]
        seen[kind] += 1
    return places
