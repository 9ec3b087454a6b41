"""Whether lanes that would repeat one another's work on a vector should deal it out among themselves instead.

A vector that is broadcast into a matrix, or reduced from one, has the matrix's layout: each of 8 lanes might hold the
same 16 elements. Dealt out, each holds 2, and shuffles bring the others back. No barrier is needed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from mlir import ir

from tilec.analysis.plan.workload import instructions_of, times_run
from tilec.ir.declare import Op
from tilec.ir.ops import Fold, Load, Rearrangement, Reduce, ThreadAccess
from tilec.ir.traverse import is_elementwise
from tilec.ir.types import is_tile
from tilec.layout.registers import RegisterLayout
from tilec.layout.shuffles import plan_shuffles
from tilec.targets.rates import ACCESS_INSTRUCTIONS, SHUFFLE_INSTRUCTIONS


@dataclass
class Traffic:
    """Of the tiles that share a layout, for each element. Ops count as often as their loops run them."""

    instructions: float = 0
    arrivals: float = 0
    """From a layout that repeats elements, so that each lane only picks its own."""
    departures: float = 0


def traffic_by_group(ops: Iterable[Op], group_of: Callable[[ir.Value], Hashable]) -> dict[Hashable, Traffic]:
    found: dict[Hashable, Traffic] = defaultdict(Traffic)
    for op in ops:
        if isinstance(op, Rearrangement):
            found[group_of(op.source)].departures += times_run(op)
        if isinstance(op, Rearrangement | Reduce):
            for result in filter(is_tile, op.results):
                found[group_of(result)].arrivals += times_run(op)
        if isinstance(op, ThreadAccess):
            found[group_of(op.result if isinstance(op, Load) else op.operands[-1])].instructions += (
                ACCESS_INSTRUCTIONS * times_run(op)
            )
        elif isinstance(op, Fold):
            found[group_of(op.tiles[0])].instructions += len(op.tiles) * times_run(op)
        elif is_elementwise(op):
            found[group_of(op.results[0])].instructions += instructions_of(op) * times_run(op)
    return found


def spread_if_cheaper(layout: RegisterLayout, traffic: Traffic) -> RegisterLayout:
    spread = layout.spread_over_lanes()
    held, saved = len(layout.values), len(layout.values) - len(spread.values)
    moving = held * (traffic.arrivals + SHUFFLE_INSTRUCTIONS * traffic.departures)
    return spread if saved * traffic.instructions > moving and plan_shuffles(spread, layout) else layout
