"""The commonest invariant: that a pass has replaced every op of some kind."""

from tilec.ir.declare import Op
from tilec.ir.module import kernel_of
from tilec.ir.traverse import walk
from tilec.passes.registry import Invariant


def none_left(kind: type[Op]) -> Invariant:
    return Invariant(f"no {kind.name} to be left", lambda module: next(iter(walk(kernel_of(module), kind)), None))
