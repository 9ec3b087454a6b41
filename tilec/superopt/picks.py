"""The outcome of a tuning as plain data, from which another process makes the same kernels without timing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilec.ops.operands import Operand
from tilec.superopt import plans
from tilec.superopt.sampling import Sampler
from tilec.superopt.search import Findings
from tilec.superopt.steps import Step
from tilec.superopt.tiling import Sizes
from tilec.superopt.tuning import Tuning


class Pick(NamedTuple):
    plan: int
    pieces: tuple[tuple[int, tuple[tuple[Any, ...], ...]], ...]
    """For each, the place of its graph, and the sizes of its one or two kernels."""


def pick_of(findings: Findings, tuning: Tuning) -> Pick:
    pieces = tuple(
        (piece.graphs.index(step.instance.graph), tuple(tuple(tiling.sizes) for tiling in step.instance.tilings))
        for piece, step in zip(tuning.plan, tuning.steps)
    )
    return Pick(findings.plans.index(tuning.plan), pieces)


def steps_of(findings: Findings, pick: Pick, inputs: Sequence[Operand]) -> list[Step]:
    """They are meant to run among a model's other kernels, so each is launched while the one before it finishes."""
    plan, steps = findings.plans[pick.plan], []
    setting = plans.setting_for(findings.program, inputs, {piece.result: piece.target for piece in plan})
    for number, (piece, (graph, sizes)) in enumerate(zip(plan, pick.pieces), 1):
        sampler = Sampler(piece.graphs[graph], piece.target, piece.result, setting)
        instance = sampler.instance(*(Sizes(*each) for each in sizes))
        steps.append(Step(f"{findings.program.name}_{number}", instance, starts_early=True))
    return steps
