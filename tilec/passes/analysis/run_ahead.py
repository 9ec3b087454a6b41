"""Whether the filling of a buffer can be taken out of the code around it, and done earlier."""

from collections.abc import Sequence

from mlir import ir

from tilec.ir.declare import Effect
from tilec.ir.rewrite import Liveness
from tilec.ir.traverse import ancestors, effect_of, users, walk
from tilec.passes.analysis.memory import Memory

FILLS = ("tile.copy", "tile.copy_scalar", "tile.tma_load")
_RING_OPS = ("tile.ring", "tile.ring_acquire", "tile.ring_publish", *FILLS)


def fillers_of(ring: ir.Operation) -> list[ir.Operation]:
    """The ops that acquire, fill and publish a ring's slots."""
    found = []
    for op in users(ring.result):
        if op.name in ("tile.ring_acquire", "tile.ring_publish"):
            found.append(op)
        elif op.name == "tile.ring_buffer":
            found += [user for user in users(op.result) if user.name in FILLS]
    return found


def why_not_ahead(memory: Memory, fillers: Sequence[ir.Operation], scope: ir.Operation) -> str | None:
    """The reason, if any, why these ops and all that they need inside `scope` cannot run ahead of the rest of it."""
    if scope.name != "func.func" and walk(scope, "tile.grid_dependency"):
        return "the loop waits for another kernel"
    for op in sorted((op for op in Liveness(fillers).ops if scope in ancestors(op)), key=lambda op: op.name):
        if memory.clobberers(op, scope):
            return "a store or an atomic may change what it reads"
        if op.name in ("tile.mma", "tile.from_shared"):
            return "its address depends on a dot or on a dot's operand"
        if effect_of(op) in (Effect.WRITE, Effect.ORDERED) and op.name not in _RING_OPS:
            return f"its address depends on {op.name}"
    return None
