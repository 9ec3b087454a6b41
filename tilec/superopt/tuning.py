"""Picks a plan, graphs and sizes for one set of shapes: by timing on the GPU, or else by the cost model."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilec
from tilec.errors import CompilationError, InternalError, OutOfResources
from tilec.ops.launch import Launch
from tilec.ops.operands import Operand, allocate
from tilec.runtime import driver
from tilec.runtime.machine import machine_for
from tilec.superopt import plans
from tilec.superopt.graph import Piece, Plan
from tilec.superopt.sampling import Instance, Sampler
from tilec.superopt.search import Findings
from tilec.superopt.steps import Arrays, Candidate, Step
from tilec.superopt.tiling import Setting
from tilec.tuning import cost, tuner
from tilec.tuning.places import Place, arrays_in, place_of

Timer = Callable[[Candidate], float]
"""Gives microseconds."""
_Measure = Callable[[list[Step], Arrays], list[Step]]
"""Times the steps, and gives those that fit."""

_SHORTLIST, _REFINEMENTS = 16, 10
_WORTH_TIMING = 2
"""The cost model may be wrong by this factor."""
_RIVAL_PLAN = 1.1
"""Timing a second plan takes as long as the first for each of its pieces, so it has to look nearly as good."""
_WARMUP_MILLISECONDS, _TIMED_MILLISECONDS = 1, 4


@dataclass(frozen=True)
class Tuning:
    steps: tuple[Step, ...]
    is_fused: bool
    plan: Plan
    timed: tuple[Step, ...] = ()
    """Every candidate that was run."""


def tune(
    findings: Findings,
    inputs: Sequence[Operand],
    arrays: Arrays,
    is_timed: bool,
    timer: Timer | None,
    timing: Mapping[str, Any] | None = None,
) -> Tuning:
    """`timing` has keywords of `tuner.measure`, in place of the usual ones."""
    program = findings.program
    unfused = plans.unfused(program.targets[0], program.result)
    ranked: list[tuple[float, Plan, list[_Choice]]] = []
    for plan in (*findings.plans, unfused):
        if ranked and cost.least_time(len(plan), 0, machine_for(inputs[0].device)) > _RIVAL_PLAN * ranked[0][0]:
            continue
        setting = plans.setting_for(program, inputs, {piece.result: piece.target for piece in plan})
        choices = [_Choice(piece, setting) for piece in plan]
        if all(choice.instances for choice in choices):
            ranked.append((sum(choice.instances[0].estimate.microseconds for choice in choices), plan, choices))
            ranked.sort(key=lambda entry: entry[0])

    measure = functools.partial(_measure, names=list(arrays), timer=timer, timing=timing)
    tunings, timed = list[tuple[tuple[Step, ...], bool, Plan]](), list[Step]()
    for microseconds, plan, choices in ranked:
        if tunings and (not is_timed or microseconds > _RIVAL_PLAN * ranked[0][0]):
            break
        held, steps = dict(arrays), []
        with contextlib.suppress(OutOfResources):
            for number, choice in enumerate(choices, 1):
                name = f"{program.name}_{number if len(plan) > 1 else 'kernel'}"
                step = choice.fastest(name, held, measure, timed) if is_timed else choice.first_to_fit(name, held)
                steps.append(step)
            tunings.append((tuple(steps), len(plan) < len(unfused), plan))
    if not tunings:
        raise OutOfResources(f"no kernel for {program.name}() fits on this GPU at these shapes")
    return Tuning(*min(tunings, key=lambda each: sum(step.microseconds for step in each[0])), tuple(timed))


class _Choice:
    """Chooses among the graphs and sizes of one piece."""

    def __init__(self, piece: Piece, setting: Setting) -> None:
        self._samplers = {graph: Sampler(graph, piece.target, piece.result, setting) for graph in piece.graphs}
        instances = (instance for sampler in self._samplers.values() for instance in sampler.instances())
        self.instances = sorted((each for each in instances if not each.estimate.excess), key=lambda e: e.estimate)

    def first_to_fit(self, name: str, arrays: Arrays) -> Step:
        for instance in self._shortlist():
            step = Step(name, instance)
            with contextlib.suppress(OutOfResources):
                for launch, arguments in step.bound(held := dict(arrays)):
                    launch.kernel.warmup(*arguments, grid=launch.grid, **launch.keywords)
                arrays[step.result] = held[step.result]
                return step
        raise OutOfResources(f"no candidate for {name} fits")

    def fastest(self, name: str, arrays: Arrays, measure: _Measure, timed: list[Step]) -> Step:
        """Times a varied shortlist, and then the neighbours of its winner."""
        steps = measure([Step(name, each) for each in self._shortlist()], arrays)
        if not steps:
            raise OutOfResources(f"no candidate for {name} fits")
        leader, sources = _fastest(steps).instance, {step.source for step in steps}
        near = [Step(name, each) for each in self._samplers[leader.graph].neighbours(leader)]
        steps += measure([step for step in near if step.source not in sources][:_REFINEMENTS], arrays)
        timed += steps
        (best := _fastest(steps))(arrays)
        return best

    def _shortlist(self) -> list[Instance]:
        """The best for each style and grid, with the styles taking turns."""
        limit = _WORTH_TIMING * self.instances[0].estimate.microseconds
        likely = [each for each in self.instances if each.estimate.microseconds <= limit]
        by_grid = tuner.places_within_kinds(likely, lambda each: (_style(each), *each.tilings[0].grid.values()))
        places = tuner.places_within_kinds((each for each in likely if by_grid[each] == 0), _style)
        return sorted(places, key=places.__getitem__)[:_SHORTLIST]


def _style(instance: Instance) -> Hashable:
    sizes = instance.tilings[0].sizes
    return sizes.trips > 1 and instance.graph.loop, instance.graph.split, sizes.transposed


def _fastest(steps: list[Step]) -> Step:
    return tuner.fastest({step: step.microseconds for step in steps})


def _measure(
    steps: list[Step], arrays: Arrays, names: list[str], timer: Timer | None, timing: Mapping[str, Any] | None
) -> list[Step]:
    like = next(iter(arrays.values()))

    @functools.cache  # The steps share their outputs.
    def array_for(operand: Operand) -> Any:
        if operand.device is None and not timer:  # Copying a host array must not count.
            return _stand_in(operand)
        return arrays[operand.name] if operand.name in arrays else allocate(operand, like)

    def launches(step: Step) -> list[tuple[Launch, list[Any]]]:
        return [(launch, [array_for(step.operands[name]) for name in used]) for launch, used in step.launches]

    def run(bound: list[tuple[Launch, list[Any]]]) -> None:
        for launch, arguments in bound:
            launch(*arguments)

    if driver.active_backend() == "cuda":
        every = [pair for step in steps for pair in launches(step)]
        with contextlib.suppress(CompilationError, InternalError):  # It comes up again when its step is tried.
            tuner.compile_ahead(lambda: [draft for launch, arguments in every for draft in launch.drafts(*arguments)])
    calls = {step: functools.partial(run, launches(step)) for step in steps}
    if timer:
        times, _ = tuner.measure(calls, timer=lambda step: timer(Candidate(step, names, arrays)))
    else:
        timing = timing or {"warmup": _WARMUP_MILLISECONDS, "rep": _TIMED_MILLISECONDS, "place": _place(arrays)}
        times, _ = tuner.measure(calls, **timing)
    for step, time in times.items():
        step.measured = time if timer else 1e3 * time
    return list(times)


def why_not_timed(inputs: Sequence[Operand], arrays: Arrays) -> str | None:
    if driver.active_backend() != "cuda":
        return "no GPU is in use"
    if inputs[0].device is None:
        return "a host array runs backwards" if any(min(each.strides, default=0) < 0 for each in inputs) else None
    return "a CUDA graph is being captured" if _place(arrays).is_capturing() else None


def _stand_in(operand: Operand) -> Any:
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(operand.shape, operand.strides))
    return tilec.to_device(np.resize(np.random.default_rng(0).random(4099).astype(operand.dtype.numpy), span))


def _place(arrays: Arrays) -> Place:
    return place_of(arrays_in(arrays.values()))
