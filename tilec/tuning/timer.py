"""Times calls side by side: with events on a GPU's stream, or by the clock where there is no GPU."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from tilec.runtime import driver
from tilec.runtime.arrays import streams
from tilec.runtime.driver import check
from tilec.tuning.places import Place, current_place
from tilec.tuning.progress import progress

Call = Callable[[], Any]
Key = TypeVar("Key", bound=Hashable)
_Runner = Callable[[list[Key]], list[float]]
"""Runs the calls with these keys in order, and gives the milliseconds of each."""

_FLUSH_BYTES = 256 << 20
_HEAD_STARTS = (1, 8, 64)
"""How many flushes keep the GPU busy while the host queues a call: at the first try, and at each retry."""
_PILOT_RUNS = 3
_MAX_RUNS = 10_000


def time_side_by_side(
    calls: Mapping[Key, Call],
    *,
    rounds: int = 1,
    warmup: float = 0,
    rep: float = 0,
    place: Place | None = None,
    prepare: Callable[[Key], Any] = lambda key: None,
    flush: bool = True,
    after_flush: Call = lambda: None,
    hide_host: bool = True,
    title: str = "Timing",
) -> dict[Key, list[float]]:
    """The milliseconds of every run of each call.

    Each call has one turn in each of the `rounds`, and their order rotates, so that all meet the same clocks and
    temperatures. A turn is one run, or as many as make a call's turns last `rep` milliseconds in all. Before that, each
    call runs once to compile, and then for `warmup` milliseconds. Both budgets include the work between the runs.

    A run is `prepare(key)`, a `flush` of the L2 cache, `after_flush()` and the call, of which only the call is timed.
    With `hide_host`, a run is repeated if the GPU had to wait for the host to queue it; that needs the `flush`.
    The `place` is by default the current stream of PyTorch or CuPy.
    """
    with ExitStack() as stack:
        advance = stack.enter_context(progress(title, len(calls) * (rounds + 1) * (len(calls) > 1)))
        if place or driver.has_gpu():
            run = stack.enter_context(_on_gpu(calls, prepare, place or current_place(), flush, after_flush, hide_host))
        else:
            run = _on_host(calls, prepare)
        turns: list[list[Key]] = []
        for key in calls:
            turns.append([key] * max(_warm_up(run, key, warmup, rep) // rounds, 1))
            advance()
        times: dict[Key, list[float]] = {key: [] for key in calls}
        for _ in range(rounds):
            order = [key for turn in turns for key in turn]
            for key, milliseconds in zip(order, run(order)):
                times[key].append(milliseconds)
            advance(len(calls))
            turns = turns[1:] + turns[:1]
        return times


def _warm_up(run: _Runner[Key], key: Key, warmup: float, rep: float) -> int:
    """Gives the number of runs that fit in `rep` milliseconds."""
    run([key])
    if not (warmup or rep):
        return 0
    start = time.perf_counter()
    run([key] * _PILOT_RUNS)
    per_run = (time.perf_counter() - start) * 1e3 / _PILOT_RUNS
    run([key] * min(int(warmup / per_run), _MAX_RUNS))
    return min(int(rep / per_run), _MAX_RUNS)


def _on_host(calls: Mapping[Key, Call], prepare: Callable[[Key], Any]) -> _Runner[Key]:
    def run_once(key: Key) -> float:
        prepare(key)
        start = time.perf_counter()
        calls[key]()
        return (time.perf_counter() - start) * 1e3

    return lambda keys: list(map(run_once, keys))


@contextmanager
def _on_gpu(
    calls: Mapping[Key, Call],
    prepare: Callable[[Key], Any],
    place: Place,
    flush: bool,
    after_flush: Call,
    hide_host: bool,
) -> Iterator[_Runner[Key]]:
    api, stream = driver.cuda(), place.stream
    blocking: set[Key] = set()  # Calls that no head start helps, because they wait for the GPU themselves.

    def queue(key: Key, events: ExitStack) -> tuple[Any, Any]:
        for flushes in _HEAD_STARTS if hide_host and flush and key not in blocking else _HEAD_STARTS[:1]:
            prepare(key)
            for _ in range(flushes):
                if scratch:
                    check(api.cuMemsetD32Async(scratch, 0, _FLUSH_BYTES // 4, stream), "clearing the L2 cache")
                after_flush()
            events.callback(api.cuEventDestroy, start := streams.record_event(stream, timed=True))
            calls[key]()
            events.callback(api.cuEventDestroy, end := streams.record_event(stream, timed=True))
            if api.cuEventQuery(start)[0]:  # The GPU has not reached the call yet.
                break
        else:
            blocking.add(key)
        return start, end

    def run(keys: list[Key]) -> list[float]:
        with ExitStack() as events:
            spans = [queue(key, events) for key in keys]
            check(api.cuStreamSynchronize(stream), "timing")
            return [driver.elapsed_milliseconds(start, end) for start, end in spans]

    with place.device.current(), ExitStack() as cleanup:
        scratch = 0
        if flush:
            status, block = api.cuMemAlloc(_FLUSH_BYTES)
            if not status:  # On a full GPU, timings with a warm cache are better than none.
                cleanup.callback(api.cuMemFree, scratch := int(block))
        yield run
