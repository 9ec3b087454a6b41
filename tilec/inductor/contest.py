"""One GEMM's candidates: checked against ATen, and timed beside it."""

import collections
import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilec.backend.compiler import CompiledKernel
from tilec.errors import CompilationError, InternalError, OutOfResources
from tilec.inductor import reference, samples
from tilec.inductor.plan import Call, Plan, finishing_launch, inputs_of
from tilec.inductor.recipe import Recipe, Schedule, Step
from tilec.inductor.reporting import first_line
from tilec.inductor.samples import Layout
from tilec.inductor.schedules import best_schedules
from tilec.inductor.torch_private import keep_gpu_busy
from tilec.runtime.machine import machine_for

ATEN, EPILOGUE, _NOTHING = "aten", "epilogue alone", "nothing"
_LEAST_MICROSECONDS = 0.5
_UNFIT = (CompilationError, InternalError, OutOfResources)
_CHECKED_ROWS = 256
_ERROR_OF_ROUNDING = {1: 0.1, 2: 0.02, 4: 0.02}
"""By the size of the narrowest type on the way, relative to the norm."""
_RUNS, _FLUSH_BYTES = 11, 128 << 20
_HEAD_STARTS = (300_000, 2_000_000, 10_000_000)


class Candidate(NamedTuple):
    schedule: Schedule
    is_fused: bool

    def __str__(self) -> str:
        return f"{self.schedule}{' fused' * self.is_fused}"


class Contest(NamedTuple):
    """GEMMs with equal contests share one outcome."""

    bare: Recipe
    fused: Recipe | None
    """Its tensors start with the bare one's."""
    layouts: tuple[Layout, ...]
    device: Any

    def candidates(self) -> list[Candidate]:
        """The model's favourite first."""
        tensors = [samples.empty(layout, "meta") for layout in self.layouts]
        schedules = best_schedules(self.bare.product, tensors, machine_for(self.device.index))
        return [Candidate(schedule, is_fused) for is_fused in (True, False)[not self.fused :] for schedule in schedules]

    def recipe(self, candidate: Candidate) -> Recipe:
        return self.fused if self.fused and candidate.is_fused else self.bare


def drafts(contest: Contest) -> list[CompiledKernel]:
    """The kernels that `run` will launch, for compiling all at once."""
    tensors, found = [samples.empty(layout, contest.device) for layout in contest.layouts], []
    for launch, arguments in _all_calls(contest, tensors):
        with contextlib.suppress(*_UNFIT):  # `run` meets it again, and says so.
            keywords = {**launch.keywords, "grid": launch.grid, "warmup": True}
            found += launch.kernel.drafts(*arguments, *launch.trailing, **keywords)
    return found


def run(contest: Contest) -> tuple[dict[str, float], list[str]]:
    """The microseconds of ATen, of each sound candidate and of the epilogue alone; and the others' faults."""
    tensors = samples.random_tensors(contest.bare.product, contest.layouts, contest.device)
    calls, faults = {ATEN: reference.aten_call(contest.bare, tensors)}, []
    rows = slice(None, None, calls[ATEN]().shape[-2] // _CHECKED_ROWS | 1)
    expected = functools.cache(lambda recipe: reference.evaluate(recipe, tensors, rows))
    for candidate in contest.candidates():
        recipe = contest.recipe(candidate)
        plan = Plan(recipe, candidate.schedule, tensors)
        # Poisoned, or a tile that it skipped would show what the last candidate left in the same memory.
        outputs = [output.view(torch.uint8).fill_(0x7F).view(output.dtype) for output in plan.allocate(tensors)]
        try:
            for launch, arguments in plan.calls(tensors, outputs):
                launch(*arguments)
        except _UNFIT as error:
            faults.append(f"{candidate}: {first_line(error)}")
            continue
        if all(_agree(contest, recipe, got[..., rows, :], want, rows) for got, want in zip(outputs, expected(recipe))):
            calls[str(candidate)] = functools.partial(plan, tensors)
        else:
            faults.append(f"{candidate}: its result is not ATen's")
    if contest.fused:
        launch, arguments = _epilogue_alone(contest.fused, tensors, calls[ATEN]())
        calls[EPILOGUE] = functools.partial(launch, *arguments)
    return time_side_by_side(calls, contest.device), faults


def time_side_by_side(calls: Mapping[str, Callable[[], Any]], device: Any) -> dict[str, float]:
    """Median microseconds, from a cold L2. They take turns run by run, so that all meet the same clocks."""
    order, spans = [*calls.items(), (_NOTHING, lambda: None)], collections.defaultdict(list)
    with torch.cuda.device(device):
        flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device=device)
        for _ in range(_RUNS):
            for name, call in order:
                spans[name].append(_run_between_events(call, flush))
            order = order[1:] + order[:1]
        torch.cuda.synchronize()
    medians = {name: 1e3 * statistics.median(x.elapsed_time(y) for x, y in spans[name]) for name in spans}
    # The events take time too, which a GEMM and its separate epilogue would be charged twice.
    return {name: round(max(medians[name] - medians[_NOTHING], _LEAST_MICROSECONDS), 2) for name in calls}


def _run_between_events(call: Callable[[], Any], flush: Any) -> tuple[Any, Any]:
    """Tries again if the GPU got to the call before the host had queued it, since the wait would be counted."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for cycles in _HEAD_STARTS:
        flush.sum()  # Writing would leave dirty lines, for the call to pay for.
        keep_gpu_busy(cycles)
        start.record()
        call()
        end.record()
        if not start.query():
            break
    return start, end


def _all_calls(contest: Contest, tensors: Sequence[Any]) -> Iterator[Call]:
    for candidate in contest.candidates():
        plan = Plan(contest.recipe(candidate), candidate.schedule, tensors)
        yield from plan.calls(tensors, outputs := plan.allocate(tensors))
    if contest.fused:
        yield _epilogue_alone(contest.fused, tensors, outputs[0])  # The last candidate is a bare one.


def _epilogue_alone(recipe: Recipe, tensors: Sequence[Any], result: Any) -> Call:
    """Stands for the pointwise kernel that Inductor would put after the GEMM."""
    steps = list(recipe.steps)
    steps[recipe.aten.result] = Step("product")
    rest = recipe._replace(steps=tuple(steps), outputs=tuple(set(recipe.outputs) - {recipe.aten.result}))
    outputs = [torch.empty_like(result, dtype=getattr(torch, steps[step].dtype)) for step in rest.outputs]
    return finishing_launch(rest, tensors, 1), (result, inputs_of(rest, tensors), tuple(outputs))


def _agree(contest: Contest, recipe: Recipe, got: Any, want: Any, rows: slice) -> bool:
    if (grouping := recipe.product.grouping) in ("rows", "columns"):  # What no group covers is left undefined.
        covered = samples.grouped_extent(recipe.product, contest.layouts)
        part = (slice(math.ceil(covered / rows.step)),) if grouping == "rows" else (..., slice(covered))
        got, want = got[part], want[part]
    narrowest = min(getattr(torch, step.dtype).itemsize for step in recipe.steps if step.operation != "input")
    got, want = got.double(), want.double()
    is_finite = want.isfinite()
    error, size = (x.where(is_finite, 0).norm() for x in (got - want, want))
    return bool(error <= _ERROR_OF_ROUNDING[narrowest] * size)
