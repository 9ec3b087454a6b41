"""Gives tensor maps to the copies and stores that ask for TMA by name. One that cannot have it is an error."""

from mlir import ir

from tilec.errors import CompilationError
from tilec.ir import builder
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import MULTICAST
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of
from tilec.ir.rewrite import erase, sweep
from tilec.ir.traverse import constant_of, walk
from tilec.passes.analysis.affine import NotAffine
from tilec.passes.analysis.contiguity import Contiguity
from tilec.passes.recognize_views import Window, wgmma_behind
from tilec.passes.registry import tile_pass


@tile_pass
def demand_tma(module: ir.Module) -> None:
    """Use TMA where the kernel says so, unless the option `tma` is off."""
    kernel = kernel_of(module)
    ops = [op for op in walk(kernel, "tile.copy", "tile.store") if attribute(op, "demand")]
    if not ops or options_of(module).tma is False:
        return
    facts = Contiguity(module)
    for op in ops:
        try:
            with builder.before(op):
                (_load if op.name == "tile.copy" else _store)(module, facts, op)
        except NotAffine as reason:
            raise CompilationError(f"TMA cannot take this, as {reason}", source_location(op)) from None
    sweep(kernel)


def _store(module: ir.Module, facts: Contiguity, store: ir.Operation) -> None:
    if (mma := wgmma_behind(store.operands[2])) is None:
        raise NotAffine("what it stores does not come from a wgmma")
    Window(module, facts, store, mma).rewrite()


def _load(module: ir.Module, facts: Contiguity, copy: ir.Operation) -> None:
    *access, buffer = copy.operands
    fetch = builder.create("tile.fetch", [*access, builder.constant(0, "i1")], [buffer.type])
    fetch = Window(module, facts, fetch, None).rewrite()
    is_view, *coordinates = list(fetch.operands)[3:]
    if constant_of(is_view) != 1:
        raise NotAffine("its indices wrap, clamp or have a lower bound")
    is_shared = attribute(copy, "demand") == "multicast" and options_of(module).multicast is not False
    if is_shared:
        if not walk(kernel_of(module), "tile.is_producer") or options_of(module).persistent:
            raise NotAffine("multicast needs a producer, and the programs as they were launched")
        set_attribute(module.operation, MULTICAST, True)
    operands = [buffer, builder.constant(is_shared, "i1"), *coordinates]
    builder.create("tile.tma_load", operands, map=attribute(fetch, "map"))
    erase(copy)
