"""Alias analysis: which arguments each access to global memory may touch, and which accesses it orders."""

import functools
from typing import NamedTuple

from mlir import ir

from tilec.ir.declare import Effect, Op, attribute
from tilec.ir.gpu_ops import Prefetch, TmaLoad, TmaStore
from tilec.ir.hardware import PROGRAMS, VIEWS, view_of
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import Access, AnyAtomic, Atomic, InlinePtx, Load, Store
from tilec.ir.rewrite import BackwardSlice
from tilec.ir.traverse import ancestor_in, ancestors, effect_of, is_used, owner_of, position_of, sources_of, walk
from tilec.ir.types import is_pointer, is_tile
from tilec.ir.upstream import Function, Loop, While


class MemoryEffect(NamedTuple):
    parameters: frozenset[int] | None
    """None if the address could be anything."""
    writes: bool
    acquires: bool = False
    """It may learn that others are done with some memory, so no later access may start before it."""
    releases: bool = False
    """It may tell others that this program is done, so every earlier access must finish first."""


_ANYTHING = MemoryEffect(None, writes=True, acquires=True, releases=True)


def parameters_behind(pointer: ir.Value) -> frozenset[int] | None:
    found, seen, work = set(), set(), [pointer]
    while work:
        if (value := work.pop()) in seen:
            continue
        seen.add(value)
        op = owner_of(value)
        if isinstance(op, Function):
            found.add(position_of(value))
            continue
        inputs = sources_of(value) or [operand for operand in op.operands if is_pointer(operand)]
        if not inputs or effect_of(op) is not Effect.NONE:
            return None
        work += inputs
    return frozenset(found)


def is_float_sum(op: Op) -> bool:
    """Whether it adds a tile of floats to memory, and nothing reads what was there."""
    if isinstance(op, Atomic):
        return op.kind == "fadd" and is_tile(op.result) and not is_used(op.result)
    return isinstance(op, TmaStore) and op.adds


def _is_opaque(op: Op) -> bool:
    """A volatile load, or inline PTX with side effects. Kernels build their own synchronisation from these."""
    return isinstance(op, Load | InlinePtx) and effect_of(op) is Effect.WRITE


class Memory:
    """Distinct arguments are disjoint, unless the launch found otherwise."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._aliased = options_of(module).aliased
        self._writers: dict[Op, list[tuple[Op, MemoryEffect]]] = {}

    def access(self, op: Op) -> MemoryEffect | None:
        if _is_opaque(op):
            return _ANYTHING
        if isinstance(op, AnyAtomic):
            return self._atomic(op)
        if isinstance(op, Access) and not isinstance(op, Prefetch):
            return MemoryEffect(parameters_behind(op.pointer), effect_of(op) is Effect.WRITE)
        if isinstance(op, TmaLoad | TmaStore):
            return MemoryEffect(frozenset([view_of(self._module, op).parameter]), isinstance(op, TmaStore))
        return None

    def _atomic(self, op: AnyAtomic) -> MemoryEffect:
        """A relaxed atomic orders too, if a loop spins on it or on its memory.

        A tile of atomics that only accumulates into memory is `acq_rel` just because that is the default. Unless the
        program also observes that memory it learns nothing from them, so they are not treated as acquiring. If they
        add floats, and no other kind of write can come first, they have nothing to release either.
        """
        order, plain = op.order, MemoryEffect(parameters_behind(op.pointer), True)
        near = {other: is_spin for other, (seen, is_spin) in self._observers.items() if self.overlap(plain, seen)}
        is_spin, is_awaited, is_unobserved = near.get(op, False), any(near.values()), is_tile(op.result) and not near
        if order == "acq_rel" and is_unobserved and is_float_sum(op) and op.scope != "sys":
            order = "relaxed" if all(_always_precedes(op, other) for other in self._other_writes) else order
        return plain._replace(
            acquires=is_spin or order == "acquire" or (order == "acq_rel" and not is_unobserved),
            releases=order in ("release", "acq_rel") or (order == "relaxed" and is_awaited and not is_spin),
        )

    @functools.cached_property
    def _other_writes(self) -> list[Op]:
        """Those that are not sums of floats."""
        writes = (op for op in walk(kernel_of(self._module)) if effect_of(op) is Effect.WRITE)
        return [op for op in writes if not is_float_sum(op)]

    @functools.cached_property
    def _observers(self) -> dict[Op, tuple[MemoryEffect, bool]]:
        """The ops whose results show what other programs wrote: what each reads, and whether a loop spins on it."""
        kernel = kernel_of(self._module)
        reads = walk(kernel, Load, AnyAtomic)
        observers = [op for op in reads if (isinstance(op, AnyAtomic) or op.volatile) and is_used(op.result)]
        spins: set[Op] = set()
        for loop in walk(kernel, While) if observers else ():
            tested = BackwardSlice([loop]).ops.intersection(observers)
            if any(loop in ancestors(op) for op in tested):
                spins |= tested
        return {op: (MemoryEffect(parameters_behind(op.pointer), False), op in spins) for op in observers}

    def overlap(self, first: MemoryEffect, second: MemoryEffect) -> bool:
        """Whether they may touch the same bytes, and one of them writes."""
        if not (first.writes or second.writes):
            return False
        if self._aliased or first.parameters is None or second.parameters is None:
            return True
        return bool(first.parameters & second.parameters)

    def writers(self, scope: Op) -> list[tuple[Op, MemoryEffect]]:
        if scope not in self._writers:
            found = ((op, self.access(op)) for op in walk(scope))
            self._writers[scope] = [(op, access) for op, access in found if access and access.writes]
        return self._writers[scope]

    def clobberers(self, op: Op, scope: Op) -> list[Op]:
        """The other ops in `scope` that may write what an op touches, or that let other programs do so."""
        if (access := self.access(op)) is None:
            return []
        return [
            writer
            for writer, write in self.writers(scope)
            if writer != op and (self.overlap(access, write) or (write.acquires and not _always_precedes(op, writer)))
        ]


def _always_precedes(first: Op, second: Op) -> bool:
    for outer in (first, *ancestors(first)):
        if (other := ancestor_in(outer.block, second)) is not None:
            in_loop = any(isinstance(op, Loop) and PROGRAMS not in op.attributes for op in ancestors(outer))
            return not in_loop and outer.is_before_in_block(other)
    return False


def unused_parameters(module: ir.Module) -> list[int]:
    """Callers often pass some other array in place of an optional one."""
    if attribute(module.operation, VIEWS, ()):  # A tensor map names its parameter without using it.
        return []
    return [index for index, argument in enumerate(kernel_of(module).body.arguments) if not is_used(argument)]


def written_parameters(module: ir.Module) -> list[int]:
    kernel = kernel_of(module)
    pointers = frozenset(index for index, argument in enumerate(kernel.body.arguments) if is_pointer(argument))
    written = {view_of(module, op).parameter for op in walk(kernel, TmaStore)}
    for op in walk(kernel, Store, AnyAtomic):
        if not (isinstance(op, Atomic) and op.kind == "load"):
            written |= parameters_behind(op.pointer) or pointers
    return sorted(pointers if any(map(_is_opaque, walk(kernel, InlinePtx))) else written)
