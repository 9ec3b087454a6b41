"""Whether the ops that fill a buffer can run ahead of the code around them, as prefetching needs."""

from collections.abc import Sequence

from tilec.analysis.memory import Memory
from tilec.ir.declare import Op, Trait
from tilec.ir.gpu_ops import AnyMma, FromShared, Ring, RingAcquire, RingPublish
from tilec.ir.hardware import accessors
from tilec.ir.ops import GridDependency
from tilec.ir.rewrite import BackwardSlice, has_effect
from tilec.ir.traverse import walk
from tilec.ir.upstream import Function
from tilec.targets import REGISTERS_PER_BLOCK

MOST_EARLY_REGISTERS, _MOST_BESIDE_DOTS = 32, 8
_PARTS_OF_REGISTERS = 8


def registers_for_early_loads(threads: int, has_dots: bool) -> int:
    """What a thread may spend on the next trip's loads, even if the plan has none to spare."""
    most = _MOST_BESIDE_DOTS if has_dots else MOST_EARLY_REGISTERS
    return min(most, REGISTERS_PER_BLOCK // threads // _PARTS_OF_REGISTERS)


def is_filler(op: Op) -> bool:
    """Whether it acquires, fills or publishes a slot."""
    return isinstance(op, RingAcquire | RingPublish) or op.has(Trait.FILLS_BUFFER)


def fillers_of(ring: Ring) -> list[Op]:
    return list(filter(is_filler, accessors(ring.result)))


def why_not_ahead(memory: Memory, fillers: Sequence[Op], scope: Op) -> str | None:
    """The reason, if any, why these ops and all that they need inside `scope` cannot run ahead of the rest of it."""
    if not isinstance(scope, Function) and walk(scope, GridDependency):
        return "the loop waits for another kernel"
    needed = BackwardSlice(fillers).ops
    for op in sorted((op for op in walk(scope) if op in needed), key=lambda op: op.name):
        if memory.clobberers(op, scope):
            return "a store or an atomic may change what it reads"
        if isinstance(op, AnyMma | FromShared):
            return "its address depends on a dot or on a dot's operand"
        if has_effect(op) and not is_filler(op) and not isinstance(op, Ring):
            return f"its address depends on {op.name}"
    return None
