"""Gives tensor maps to the copies and stores for which the kernel explicitly asks for TMA.

    tile.copy %at, %mask, %zero, %buffer {demand = "tma"}  ->  tile.tma_load %buffer, %false, %x, %y, ... {map = 0}

Unlike in `recognize-views`, an access that TMA cannot take is an error.
"""

from functools import partial

from mlir import ir

from tilec.analysis.affine import Bound, NotAffine
from tilec.analysis.contiguity import Contiguity
from tilec.analysis.demand import is_dead_past
from tilec.errors import CompilationError
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import set_attribute
from tilec.ir.gpu_ops import Copy, Fetch, IsProducer, RingAcquire, RingBuffer, TmaLoad
from tilec.ir.hardware import MULTICAST
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import Store
from tilec.ir.rewrite import erase, sweep
from tilec.ir.traverse import ancestors, constant_of, is_defined_in, producer, users, walk
from tilec.ir.upstream import Loop
from tilec.passes.memory.recognize_views import Window, wgmma_behind
from tilec.passes.registry import tile_pass


@tile_pass(only_if=lambda gpu: gpu.has_tma)
def demand_tma(module: ir.Module) -> None:
    """Use TMA where the kernel says so, unless the option `tma` is off."""
    kernel = kernel_of(module)
    ops = [op for op in walk(kernel, Copy, Store) if op.demand]
    if not ops or options_of(module).tma is False:
        return
    facts = cached(Contiguity, module)
    for op in ops:
        try:
            with builder.before(op):
                _load(module, facts, op) if isinstance(op, Copy) else _store(module, facts, op)
        except NotAffine as reason:
            raise CompilationError(f"TMA cannot take this, as {reason}", source_location(op)) from None
    sweep(kernel)


def _store(module: ir.Module, facts: Contiguity, store: Store) -> None:
    if (mma := wgmma_behind(store.value)) is None:
        raise NotAffine("what it stores does not come from a wgmma")
    Window(module, facts, store, mma).store()


def _is_unused_past(copy: Copy, bound: Bound) -> bool:
    """A slot may be read on a later trip than the one that fills it, so the bound must be loop-invariant."""
    factors = [factor for term in bound.remaining.terms for factor in term.factors]
    loops = [op for op in ancestors(copy) if isinstance(op, Loop)]
    if not (filled := producer(copy.buffer, RingBuffer)) or any(is_defined_in(f, op) for f in factors for op in loops):
        return False
    buffers = [op for op in users(filled.handle) if isinstance(op, RingBuffer) and op.offset == filled.offset]
    return all(is_dead_past(op.result, bound) for op in buffers if not producer(op.slot, RingAcquire))


def _load(module: ir.Module, facts: Contiguity, copy: Copy) -> None:
    fetch = Fetch(copy.pointer, copy.mask, copy.other, builder.constant(0, "i1"), [], copy.buffer.type)
    fetch = Window(module, facts, fetch, is_unused_past=partial(_is_unused_past, copy)).fetch()
    if constant_of(fetch.is_view) != 1:
        raise NotAffine("its indices wrap, clamp or have a lower bound")
    is_shared = copy.demand == "multicast" and options_of(module).multicast is not False
    if is_shared:
        if not walk(kernel_of(module), IsProducer) or options_of(module).persistent:
            raise NotAffine("multicast needs a producer, and the programs as they were launched")
        set_attribute(module.operation, MULTICAST, True)
    TmaLoad(copy.buffer, builder.constant(is_shared, "i1"), fetch.coordinates, fetch.map)
    erase(copy)
