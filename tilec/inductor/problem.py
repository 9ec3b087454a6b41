"""One GEMM's candidates: checked against ATen, and timed beside it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilec.backend.compiler import CompiledKernel
from tilec.errors import CompilationError, InternalError, OutOfResources
from tilec.inductor import reference, samples
from tilec.inductor.plan import Call, Plan, finishing_launch, inputs_of
from tilec.inductor.pointwise import COSTLY
from tilec.inductor.recipe import Recipe, Schedule, Step
from tilec.inductor.reporting import first_line
from tilec.inductor.samples import Layout
from tilec.inductor.schedules import best_schedules, worth_timing
from tilec.runtime.machine import machine_for
from tilec.tuning import tuner
from tilec.tuning.places import arrays_in, place_of

ATEN, EPILOGUE, _NOTHING = "aten", "epilogue alone", "nothing"
_LEAST_MICROSECONDS = 0.5
_CHECKED_ROWS = 256
_ERROR_OF_ROUNDING = {1: 0.1, 2: 0.02, 4: 0.02}
"""Relative to the result's norm, by the size in bytes of the narrowest type that the recipe rounds to."""
_ROUNDS, _READ_BYTES = 11, 128 << 20


class _WrongResult(Exception):
    pass


UNFIT = (CompilationError, InternalError, OutOfResources, _WrongResult)


class Candidate(NamedTuple):
    schedule: Schedule
    is_fused: bool

    def __str__(self) -> str:
        return f"{self.schedule}{' fused' * self.is_fused}"


class Problem(NamedTuple):
    """A GEMM to tune: its recipes, and the layouts of its tensors. Equal problems are timed once."""

    bare: Recipe
    fused: Recipe | None
    """The GEMM with its epilogue. Its tensors start with those of `bare`, the GEMM alone."""
    layouts: tuple[Layout, ...]
    device: Any

    def candidates(self) -> list[Candidate]:
        """In the cost model's order, the fused ones first."""
        tensors = [samples.empty(layout, "meta") for layout in self.layouts]
        schedules = best_schedules(self.bare.product, tensors, machine_for(self.device.index))
        bare, fused = schedules[: worth_timing(self.bare.product, tensors)], list[Schedule]()
        if self.fused:  # The model knows nothing of the epilogue, and a costly one may favour any tile.
            fused = schedules if any(step.operation in COSTLY for step in self.fused.steps) else bare
        return [*(Candidate(schedule, True) for schedule in fused), *(Candidate(schedule, False) for schedule in bare)]

    def recipe(self, candidate: Candidate) -> Recipe:
        return self.fused if self.fused and candidate.is_fused else self.bare


def drafts(problem: Problem) -> list[CompiledKernel]:
    """The kernels that `measure` will launch, for compiling all at once."""
    tensors, found = [samples.empty(layout, problem.device) for layout in problem.layouts], []
    for launch, arguments in _all_calls(problem, tensors):
        with contextlib.suppress(*UNFIT):  # `measure` meets the same error, and reports it.
            found += launch.drafts(*arguments)
    return found


def measure(problem: Problem) -> tuple[dict[str, float], list[str]]:
    """The microseconds of ATen, of each sound candidate and of the epilogue alone; and the others' faults."""
    tensors = samples.random_tensors(problem.bare.product, problem.layouts, problem.device)
    aten = reference.aten_call(problem.bare, tensors)
    rows = slice(None, None, aten().shape[-2] // _CHECKED_ROWS | 1)
    expected = functools.cache(lambda recipe: reference.evaluate(recipe, tensors, rows))
    recipes = {str(each): problem.recipe(each) for each in problem.candidates()}
    plans = {str(each): Plan(problem.recipe(each), each.schedule, tensors) for each in problem.candidates()}
    calls: dict[str, Any] = {ATEN: aten, **{name: functools.partial(plan, tensors) for name, plan in plans.items()}}
    if problem.fused:
        launch, arguments = _epilogue_alone(problem.fused, tensors, aten())
        calls[EPILOGUE] = functools.partial(launch, *arguments)

    def check(name: str) -> None:
        if name not in plans:
            return
        plan, recipe = plans[name], recipes[name]
        # Filled with garbage, or a tile that it skipped would show what the last candidate left in the same memory.
        outputs = [output.view(torch.uint8).fill_(0x7F).view(output.dtype) for output in plan.allocate(tensors)]
        for launch, arguments in plan.calls(tensors, outputs):
            launch(*arguments)
        for got, want in zip(outputs, expected(recipe)):
            if not _agree(problem, recipe, got[..., rows, :], want, rows):
                raise _WrongResult("its result is not ATen's")

    timing = cold_timing(problem.device)
    times, faults = tuner.measure(calls | {_NOTHING: lambda: None}, check=check, unfit=UNFIT, **timing)
    # The events take time too, which a GEMM and its separate epilogue would be charged twice.
    overhead = times.pop(_NOTHING)
    microseconds = {name: round(max(1e3 * (time - overhead), _LEAST_MICROSECONDS), 2) for name, time in times.items()}
    reasons = {name: fault if type(fault) is _WrongResult else first_line(fault) for name, fault in faults.items()}
    return microseconds, [f"{name}: {reason}" for name, reason in reasons.items()]


def cold_timing(device: Any) -> dict[str, Any]:
    """The timer's flush fills L2 with written lines, which a short GEMM would pay to evict. Reading replaces them."""
    read = torch.zeros(_READ_BYTES // 4, dtype=torch.float32, device=device)
    return {"rounds": _ROUNDS, "place": place_of(arrays_in([read])), "after_flush": read.sum}


def _all_calls(problem: Problem, tensors: Sequence[Any]) -> Iterator[Call]:
    for candidate in problem.candidates():
        plan = Plan(problem.recipe(candidate), candidate.schedule, tensors)
        yield from plan.calls(tensors, outputs := plan.allocate(tensors))
    if problem.fused:
        yield _epilogue_alone(problem.fused, tensors, outputs[0])  # The last candidate is a bare one.


def _epilogue_alone(recipe: Recipe, tensors: Sequence[Any], result: Any) -> Call:
    """Stands for the pointwise kernel that Inductor would put after the GEMM."""
    steps = list(recipe.steps)
    steps[recipe.aten.result] = Step("product")
    rest = recipe._replace(steps=tuple(steps), outputs=tuple(set(recipe.outputs) - {recipe.aten.result}))
    outputs = [torch.empty_like(result, dtype=getattr(torch, steps[step].dtype)) for step in rest.outputs]
    return finishing_launch(rest, tensors, 1), (result, inputs_of(rest, tensors), tuple(outputs))


def _agree(problem: Problem, recipe: Recipe, got: Any, want: Any, rows: slice) -> bool:
    if (grouping := recipe.product.grouping) in ("rows", "columns"):  # What no group covers is left undefined.
        covered = samples.grouped_extent(recipe.product, problem.layouts)
        part = (slice(math.ceil(covered / rows.step)),) if grouping == "rows" else (..., slice(covered))
        got, want = got[part], want[part]
    narrowest = min(getattr(torch, step.dtype).itemsize for step in recipe.steps if step.operation != "input")
    got, want = got.double(), want.double()
    is_finite = want.isfinite()
    error, size = (x.where(is_finite, 0).norm() for x in (got - want, want))
    return bool(error <= _ERROR_OF_ROUNDING[narrowest] * size)
