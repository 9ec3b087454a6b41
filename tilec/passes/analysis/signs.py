"""Proves that an index is not negative, given that index arithmetic does not overflow.

A proof may assume the same of what the launch can check for every program. The module records those formulas, and a
launch that breaks one gets a variant compiled without assumptions.
"""

from mlir import ir

from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import NOT_NEGATIVE
from tilec.ir.module import options_of, record
from tilec.ir.traverse import constant_of, owner_of, sources_of
from tilec.ir.types import bits_of
from tilec.launch_plan import Formula
from tilec.passes.analysis.host import on_host

_ALWAYS = (
    "tile.program_id",
    "tile.num_programs",
    "tile.block_id",
    "tile.num_blocks",
    "tile.consumer_id",
    "arith.extui",
)
_IF_FIRST = (
    "tile.splat", "tile.broadcast", "tile.reshape", "tile.permute", "tile.slice", "tile.hint", "tile.convert_layout",
    "arith.extsi", "arith.remsi", "arith.remui", "arith.divui", "arith.shrsi", "arith.shrui",
)  # fmt: skip
_IF_BOTH = ("arith.addi", "arith.muli", "arith.divsi", "arith.minsi", "arith.maxsi", "arith.andi", "arith.ori")


def _premises(value: ir.Value) -> list[ir.Value] | None:
    """The values whose sign decides this one's, or None if it may be negative."""
    op = owner_of(value)
    if (number := constant_of(value)) is not None:
        return [] if number >= 0 else None
    if op.name in _ALWAYS or NOT_NEGATIVE in op.attributes:
        return []
    if bits_of(value) < 32:
        return None
    if op.name == "tile.arange":
        return [] if attribute(op, "start") >= 0 else None
    if op.name in ("arith.maxsi", "arith.andi") and (bound := constant_of(op.operands[1])) is not None and bound >= 0:
        return []
    if op.name == "arith.muli" and abs(constant_of(op.operands[1]) or 0) >= 2**24:
        return None  # A hash, which is meant to overflow.
    if op.name in _IF_BOTH:
        return list(op.operands)
    if op.name == "arith.select":
        return list(op.operands)[1:]
    if sources := sources_of(value):
        return sources
    return [op.operands[0]] if op.name in (*_IF_FIRST, "scf.for") else None


def _is_likely(value: ir.Value) -> bool:
    """Worth assuming: an argument, or what is left of one quantity after another. Not so `index - 1`."""
    op = owner_of(value)
    return op.name == "func.func" or (op.name == "arith.subi" and constant_of(op.operands[1]) is None)


def is_not_negative(module: ir.Module, value: ir.Value) -> bool:
    assumed: list[tuple[ir.Operation, Formula]] = []
    seen, work = set(), [value]
    while work:
        if (value := work.pop()) in seen:
            continue
        seen.add(value)
        if (premises := _premises(value)) is not None:
            work += premises
        elif _is_likely(value) and options_of(module).natural_arguments and (formula := on_host(value, True)):
            assumed.append((owner_of(value), formula))
        else:
            return False
    for op, checked in assumed:
        record(module, NOT_NEGATIVE, checked)
        if op.name != "func.func":
            set_attribute(op, NOT_NEGATIVE, True)  # For later proofs, when program ids may have become a loop.
    return True
