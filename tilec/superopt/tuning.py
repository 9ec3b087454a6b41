"""Picks a plan, graphs and sizes for one set of shapes: by timing on the GPU, or else by the cost model."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilec
from tilec.errors import OutOfResources
from tilec.ops.operands import Operand
from tilec.runtime import arrays as readers
from tilec.runtime import driver, streams, timing
from tilec.runtime.progress import progress
from tilec.runtime.workers import compile_all
from tilec.superopt import cost, plans
from tilec.superopt.graph import Piece, Plan
from tilec.superopt.sampling import Instance, Sampler
from tilec.superopt.search import Findings
from tilec.superopt.steps import Arrays, Candidate, Step
from tilec.superopt.tiling import Setting

Timer = Callable[[Candidate], float]
"""Gives microseconds."""
_StepTimer = Callable[[Step, Arrays], float]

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
    timed: tuple[Step, ...] = ()
    """Every candidate that was run."""


def tune(findings: Findings, inputs: Sequence[Operand], arrays: Arrays, timer: Timer | None) -> Tuning:
    program = findings.program
    unfused = plans.unfused(program.targets[0], program.result)
    ranked: list[tuple[float, Plan, list[_Choice]]] = []
    for plan in (*findings.plans, unfused):
        if ranked and cost.least_time(len(plan), 0) > _RIVAL_PLAN * ranked[0][0]:
            continue
        setting = plans.setting_for(program, inputs, {piece.result: piece.target for piece in plan})
        choices = [_Choice(piece, setting) for piece in plan]
        if all(choice.instances for choice in choices):
            ranked.append((sum(choice.instances[0].estimate.microseconds for choice in choices), plan, choices))
            ranked.sort(key=lambda entry: entry[0])

    def measure(step: Step, held: Arrays) -> float:
        assert timer
        return timer(Candidate(step, list(arrays), held))

    tunings, timed = list[tuple[tuple[Step, ...], bool]](), list[Step]()
    for microseconds, plan, choices in ranked:
        if tunings and (not timer or microseconds > _RIVAL_PLAN * ranked[0][0]):
            break
        held, steps = dict(arrays), []
        with contextlib.suppress(OutOfResources):
            for number, choice in enumerate(choices, 1):
                name = f"{program.name}_{number if len(plan) > 1 else 'kernel'}"
                steps.append(choice.fastest(name, held, measure, timed) if timer else choice.first_to_fit(name, held))
            tunings.append((tuple(steps), len(plan) < len(unfused)))
    if not tunings:
        raise OutOfResources(f"no kernel for {program.name}() fits on this GPU at these shapes")
    return Tuning(*min(tunings, key=lambda each: sum(step.microseconds for step in each[0])), tuple(timed))


class _Choice:
    """Among the graphs and sizes of one piece."""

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

    def fastest(self, name: str, arrays: Arrays, timer: _StepTimer, timed: list[Step]) -> Step:
        """Times a varied shortlist, and then the neighbours of its winner."""
        steps = _race([Step(name, each) for each in self._shortlist()], arrays, timer)
        if not steps:
            raise OutOfResources(f"no candidate for {name} fits")
        leader, sources = steps[0].instance, {step.source for step in steps}
        near = [Step(name, each) for each in self._samplers[leader.graph].neighbours(leader)]
        steps += _race([step for step in near if step.source not in sources][:_REFINEMENTS], arrays, timer)
        timed += steps
        best = min(steps, key=lambda step: step.microseconds)
        best(arrays)
        return best

    def _shortlist(self) -> list[Instance]:
        """The best of each kind, since the model errs most between kinds."""
        kinds: dict[Hashable, Instance] = {}
        for instance in self.instances:
            kinds.setdefault((_style(instance), *instance.tilings[0].grid.values()), instance)
        taken = Counter[Hashable]()

        def turn(instance: Instance) -> int:
            taken[_style(instance)] += 1
            return taken[_style(instance)]

        limit = _WORTH_TIMING * self.instances[0].estimate.microseconds
        return sorted((each for each in kinds.values() if each.estimate.microseconds <= limit), key=turn)[:_SHORTLIST]


def _style(instance: Instance) -> Hashable:
    sizes = instance.tilings[0].sizes
    return sizes.trips > 1 and instance.graph.loop, instance.graph.split, sizes.transposed


def _race(steps: list[Step], arrays: Arrays, timer: _StepTimer) -> list[Step]:
    """Those that fit, from the fastest."""

    def drafts() -> list[Any]:
        bound = (pair for step in steps for pair in step.bound(dict(arrays)))
        return [d for launch, args in bound for d in launch.kernel.drafts(*args, grid=launch.grid, **launch.keywords)]

    while driver.active_backend() == "cuda" and compile_all(drafts()):
        pass
    with progress("Timing", len(steps)) as advance:
        for step in steps:
            with contextlib.suppress(OutOfResources):
                step.measured = timer(step, arrays)
            advance()
    return sorted((step for step in steps if step.measured is not None), key=lambda step: step.microseconds)


def why_not_timed(inputs: Sequence[Operand], arrays: Arrays) -> str | None:
    if driver.active_backend() != "cuda":
        return "no GPU is in use"
    if inputs[0].device is None:
        return "a host array runs backwards" if any(min(each.strides, default=0) < 0 for each in inputs) else None
    with driver.device(inputs[0].device).current():
        return "a CUDA graph is being captured" if streams.is_capturing(_stream(arrays)) else None


def time_on_stream(candidate: Candidate) -> float:
    """With a cold L2. Host arrays get stand-ins on the GPU, so that their copying does not count."""
    step, held = candidate.step, dict(candidate.arrays)
    ordinal = next(iter(step.operands.values())).device
    if ordinal is None:
        held = {name: _stand_in(step.operands[name]) for _, names in step.launches for name in names}
    launches = list(step.bound(held))

    def call() -> None:
        for launch, arguments in launches:
            launch(*arguments)

    device = driver.current_device() if ordinal is None else driver.device(ordinal)
    budget = _WARMUP_MILLISECONDS, _TIMED_MILLISECONDS
    return 1e3 * statistics.median(timing.time_on_gpu(call, lambda: None, *budget, device, _stream(held)))


def _stand_in(operand: Operand) -> Any:
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(operand.shape, operand.strides))
    return tilec.to_device(np.resize(np.random.default_rng(0).random(4099).astype(operand.dtype.numpy), span))


def _stream(arrays: Arrays) -> int:
    first = next(iter(arrays.values()))
    reader = readers.reader_for(first)
    assert reader, "the array has been described"
    return streams.streams_for([reader(first)], None)[0]
