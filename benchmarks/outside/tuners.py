"""Keeps autotuners from compiling many configs, and from timing them while another process has the GPU."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from triton.runtime import Autotuner

from benchmarks.harness.machine import GpuLock
from benchmarks.outside.trials import TURN_SECONDS
from tilec import torch_private
from tilec.compare.copies import Copies
from tilec.compare.launches import Launch, watching
from tilec.compare.trial import Result

CONFIGS = 4


class _Tried(Exception):
    """Ends a config's launch after its trial. If it wrote its results, the next trial could not see what changes."""


def evenly_spaced(configs: Sequence[Any]) -> list[Any]:
    places = {round(step * (len(configs) - 1) / (CONFIGS - 1)) for step in range(CONFIGS)}
    return [configs[place] for place in sorted(places)]


@contextlib.contextmanager
def watching_few_configs(trial: Callable[[Launch], Result], lock: GpuLock) -> Iterator[None]:
    """Each shape has a trial at `CONFIGS` of its tuner's configs. Inductor's kernels keep the one that it chooses."""
    inductors = torch_private.CachingAutotuner
    prune, run, choose = Autotuner.prune_configs, Autotuner.run, inductors.autotune_to_one_config
    is_tuning = False

    def show(launch: Launch) -> None:
        result = trial(launch)
        if is_tuning:
            raise _Tried(math.inf if result.outcome == "not run" else 0)

    def bench(call: Callable[[], Any], quantiles: Any) -> list[float]:
        """The program goes on with the first config that Triton can run."""
        nonlocal is_tuning
        is_tuning = True
        try:
            call()
        except _Tried as tried:
            return list(tried.args)
        finally:
            is_tuning = False
        return [0]

    def run_afresh(tuner: Any, /, *args: Any, **keywords: Any) -> Any:
        tuner.cache, tuner.cache_results, tuner.do_bench = {}, False, bench
        return run(tuner, *args, **keywords)

    def choose_in_turn(tuner: Any, /, *args: Any, **keywords: Any) -> Any:
        with lock.held(TURN_SECONDS):
            copies = Copies({str(place): value for place, value in enumerate(args)})
            return choose(tuner, *copies.arguments.values(), **keywords)

    with (
        mock.patch.object(Autotuner, "prune_configs", lambda tuner, keywords: evenly_spaced(prune(tuner, keywords))),
        mock.patch.object(Autotuner, "run", run_afresh),
        mock.patch.object(inductors, "autotune_to_one_config", choose_in_turn),
        watching(show, configs=sys.maxsize, shapes=sys.maxsize),
    ):
        yield
