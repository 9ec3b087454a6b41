"""Tunes the searched kernels of a group, checks them, and times them beside what would run in their place."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilec import config
from tilec.inductor import reference, samples
from tilec.inductor.gemms import Unsupported
from tilec.inductor.plan import Plan
from tilec.inductor.problem import UNFIT, Candidate, Problem, cold_timing
from tilec.inductor.recipe import frozen
from tilec.inductor.samples import Layout
from tilec.inductor.search.formula import Formula
from tilec.inductor.search.region_operator import VERSION, Runner, encode, operands_of
from tilec.runtime import driver
from tilec.runtime.cache.fingerprint import fingerprint
from tilec.superopt import saved, tuning
from tilec.superopt.picks import Pick, pick_of
from tilec.superopt.search import Findings
from tilec.tuning import results, tuner

SEARCHED, AS_IT_IS, _NOTHING = "searched", "as it is", "nothing"
_ERROR_OF_ROUNDING = 0.02
"""Relative to the result's norm."""
_LEAST_MICROSECONDS = 0.5


class Task(NamedTuple):
    """A region to tune, or several of one formula that run side by side."""

    formula: Formula
    findings: Findings
    layouts: tuple[Layout, ...]
    """Of the inputs of each region in turn."""
    device: Any

    def __repr__(self) -> str:
        return repr((VERSION, self.formula, saved.record_of(self.findings), self.layouts))

    def as_one(self) -> "Task":
        return self._replace(layouts=joined(self.formula, self.layouts))


def joined(formula: Formula, layouts: Sequence[Layout]) -> tuple[Layout, ...]:
    """The inputs of one region whose weights have the columns of all. It stands for them in tuning."""
    regions = formula.each_region(layouts)
    if len(regions) == 1:
        return tuple(layouts)

    def widened(alike: Sequence[Layout]) -> Layout:
        (rows, _), columns = alike[0].shape, sum(layout.shape[1] for layout in alike)
        strides = (1, alike[0].strides[1]) if alike[0].strides[0] == 1 < rows else (columns, 1)
        return alike[0]._replace(shape=(rows, columns), strides=strides)

    return tuple(widened(alike) if at in formula.weights else alike[0] for at, alike in enumerate(zip(*regions)))


class Rival(NamedTuple):
    """How a GEMM would run with no search."""

    problem: Problem
    candidate: Candidate | None
    """None is ATen."""


_known: dict[str, dict[str, float]] = {}


def untimed_pick(task: Task) -> Pick:
    """The first by the cost model that fits. Raises Unsupported."""
    task = task.as_one()
    return _tune(task, [samples.empty(layout, task.device) for layout in task.layouts], is_timed=False)[0]


def timed_pick(task: Task) -> Pick:
    """Raises Unsupported."""

    def measure() -> dict[str, float]:
        pick, microseconds = _tune(one := task.as_one(), _random_matrices(one), is_timed=True)
        return {json.dumps(pick): round(microseconds, 2)}

    (text,) = _once(measure, task, "the sizes", repr(task))
    return Pick(*frozen(json.loads(text)))


def compare(
    tasks: Sequence[Task], picks: Sequence[Pick], rivals: Sequence[Rival], others: Sequence[Layout]
) -> dict[str, float]:
    """The microseconds of a group, searched and as it is. Raises Unsupported if a searched kernel is wrong.

    `others` are the results of the kernels that Inductor would write. Each is charged as a copy, the least it can cost.
    """

    def measure() -> dict[str, float]:
        device = tasks[0].device
        ours = [_checked_call(task, pick) for task, pick in zip(tasks, picks)]
        theirs = [functools.partial(torch.neg, samples.empty(layout, device)) for layout in others]
        sides: dict[str, Sequence[Callable[[], Any]]] = {
            SEARCHED: ours,
            AS_IT_IS: [*theirs, *map(_rival_call, rivals)],
            _NOTHING: [],
        }
        calls = {name: functools.partial(_call_each, side) for name, side in sides.items()}
        times, _ = tuner.measure(calls, unfit=(), **cold_timing(device))
        overhead = times.pop(_NOTHING)
        return {name: round(max(1e3 * (time - overhead), _LEAST_MICROSECONDS), 2) for name, time in times.items()}

    of_rivals = [(*rival.problem[:-1], rival.candidate) for rival in rivals]
    return _once(measure, tasks[0], "the time", repr((tasks, picks, of_rivals, others)))


def _once(measure: Callable[[], dict[str, float]], task: Task, subject: str, key: str) -> dict[str, float]:
    """What was measured in this process or saved by another, or else a new measurement."""
    gpu, label = _gpu_name(task.device), fingerprint(key, str(torch.__version__), config.target())
    with tuner.lock:
        if (place := f"{gpu} {label}") not in _known:
            recalled = results.recall(gpu, label)
            if not (times := recalled and recalled.get("microseconds")):
                times, shapes = measure(), ", ".join(str(layout.shape) for layout in task.layouts)
                summary = f"torch.compile, {subject} of a searched region of {shapes}"
                results.remember(gpu, label, results.Tuning(index=0, summary=summary, microseconds=times))
            _known[place] = times
        return _known[place]


def _gpu_name(device: Any) -> str:
    return driver.device(device.index).name()


def _tune(task: Task, matrices: Sequence[Any], is_timed: bool) -> tuple[Pick, float]:
    inputs = operands_of(matrices)
    arrays = {each.name: matrix for each, matrix in zip(inputs, matrices)}
    timing = {"unfit": UNFIT, **cold_timing(task.device)} if is_timed else None
    chosen = tuning.tune(task.findings, inputs, arrays, is_timed, None, timing)
    if not chosen.is_fused or chosen.plan not in task.findings.plans:
        raise Unsupported("at these sizes, no fused kernel is better than one for each operator")
    return pick_of(task.findings, chosen), sum(step.microseconds for step in chosen.steps)


def _random_matrices(task: Task) -> list[Any]:
    """Scaled so that products are near 1. PyTorch's global generator is left alone."""
    generator = torch.Generator(task.device).manual_seed(0)
    matrices = [samples.empty(layout, task.device) for layout in task.layouts]
    for place, matrix in (pair for own in task.formula.each_region(matrices) for pair in enumerate(own)):
        storage = matrix.new_empty(0).set_(matrix.untyped_storage())
        storage.normal_(0, len(matrix) ** -0.5 if place in task.formula.weights else 1, generator=generator)
    return matrices


def _checked_call(task: Task, pick: Pick) -> Callable[[], Any]:
    matrices = _random_matrices(task)
    runner = Runner(encode(task.formula, task.findings, pick), matrices)
    wanted, dtype = list(map(task.formula.in_float32, task.formula.each_region(matrices))), task.formula.dtype
    # Or a tile that it skipped might show what a candidate left in the same memory.
    outputs = [torch.full_like(want, torch.nan, dtype=getattr(torch, dtype)).contiguous() for want in wanted]
    for got, want in zip(runner(matrices, outputs), wanted, strict=True):
        is_finite = want.to(got.dtype).isfinite()
        error, size = (x.where(is_finite, 0).norm() for x in (got.double() - want, want.double()))
        if not is_finite.any() or not error <= _ERROR_OF_ROUNDING * size:
            raise Unsupported("on random data, its searched kernel does not give ATen's result")
    return functools.partial(runner, matrices)


def _rival_call(rival: Rival) -> Callable[[], Any]:
    problem, candidate = rival
    tensors = samples.random_tensors(problem.bare.product, problem.layouts, problem.device)
    if candidate is None:
        return reference.aten_call(problem.bare, tensors)
    return functools.partial(Plan(problem.recipe(candidate), candidate.schedule, tensors), tensors)


def _call_each(calls: Sequence[Callable[[], Any]]) -> None:
    for call in calls:
        call()
