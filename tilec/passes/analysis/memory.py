"""Which of a kernel's arguments each access to global memory may touch."""

from typing import NamedTuple

from mlir import ir

from tilec.ir.declare import Effect, attribute
from tilec.ir.hardware import PROGRAMS, view_of
from tilec.ir.module import kernel_of, options_of
from tilec.ir.traverse import ancestor_in, ancestors, body_of, effect_of, owner_of, position_of, sources_of, walk
from tilec.ir.types import is_pointer, is_tile

ATOMICS = ("tile.atomic", "tile.atomic_cas")
_THROUGH_POINTERS = ("tile.load", "tile.store", *ATOMICS, "tile.fetch", "tile.copy", "tile.copy_scalar")


class Access(NamedTuple):
    parameters: frozenset[int] | None
    """None if the address could be anything."""
    writes: bool


def parameters_behind(pointer: ir.Value) -> frozenset[int] | None:
    found, seen, work = set(), set(), [pointer]
    while work:
        if (value := work.pop()) in seen:
            continue
        seen.add(value)
        op = owner_of(value)
        if op.name == "func.func":
            found.add(position_of(value))
            continue
        inputs = sources_of(value) or [operand for operand in op.operands if is_pointer(operand)]
        if not inputs or effect_of(op) is not Effect.NONE:
            return None
        work += inputs
    return frozenset(found)


def is_synchronizing(op: ir.Operation) -> bool:
    """Whether other programs may take the op as a sign that this one's earlier accesses are done, or the reverse."""
    if op.name in ATOMICS:
        return not is_tile(op.result) and attribute(op, "order") != "relaxed"
    return op.name in ("tile.load", "tile.inline_ptx") and effect_of(op) is Effect.WRITE


class Memory:
    """Distinct arguments are disjoint, unless the launch found otherwise."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._aliased = options_of(module).aliased
        self._writers: dict[ir.Operation, list[tuple[ir.Operation, Access]]] = {}

    def access(self, op: ir.Operation) -> Access | None:
        if is_synchronizing(op):
            return Access(None, True)
        if op.name in _THROUGH_POINTERS:
            return Access(parameters_behind(op.operands[0]), effect_of(op) is Effect.WRITE)
        if op.name in ("tile.tma_load", "tile.tma_store"):
            return Access(frozenset([view_of(self._module, op).parameter]), op.name == "tile.tma_store")
        return None

    def conflict(self, first: Access, second: Access) -> bool:
        if not (first.writes or second.writes):
            return False
        if self._aliased or first.parameters is None or second.parameters is None:
            return True
        return bool(first.parameters & second.parameters)

    def is_clobbered(self, op: ir.Operation, scope: ir.Operation) -> bool:
        """Whether something else in `scope` may write what an op touches."""
        if (access := self.access(op)) is None:
            return False
        if scope not in self._writers:
            found = ((inner, self.access(inner)) for inner in walk(scope))
            self._writers[scope] = [(inner, write) for inner, write in found if write and write.writes]
        for writer, write in self._writers[scope]:
            # What other programs write only matters to a read once this one has synchronised with them.
            if writer.name in ATOMICS and not access.writes and _always_precedes(op, writer):
                write = Access(parameters_behind(writer.operands[0]), True)
            if (writer != op or is_synchronizing(op)) and self.conflict(access, write):
                return True
        return False


def _always_precedes(first: ir.Operation, second: ir.Operation) -> bool:
    for outer in (first, *ancestors(first)):
        if (rival := ancestor_in(outer.block, second)) is not None:
            in_loop = any(
                op.name in ("scf.for", "scf.while") and PROGRAMS not in op.attributes for op in ancestors(outer)
            )
            return not in_loop and outer.is_before_in_block(rival)
    return False


def written_parameters(module: ir.Module) -> list[int]:
    kernel = kernel_of(module)
    pointers = frozenset(index for index, argument in enumerate(body_of(kernel).arguments) if is_pointer(argument))
    written = {view_of(module, op).parameter for op in walk(kernel, "tile.tma_store")}
    for op in walk(kernel, "tile.store", *ATOMICS):
        written |= parameters_behind(op.operands[0]) or pointers
    return sorted(pointers if any(map(is_synchronizing, walk(kernel, "tile.inline_ptx"))) else written)
