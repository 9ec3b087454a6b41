"""When an argument spans 2**31 elements or more, does the arithmetic that feeds an address in 64 bits.

    %at = arith.muli %row, %pitch : i32     ->  %at = arith.muli (extsi %row), (extsi %pitch) : i64

Comparisons, loop bounds, quotients and extensions of such a value see all of its bits. Any other user sees the low 32.
A hash is meant to wrap, and is brought into range by `%`, by `&` with a mask, or by an unsigned operation. So what
feeds those stays narrow, unless an address needs it for itself.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.builder import INTEGER_PREDICATES
from tilec.ir.declare import attribute
from tilec.ir.module import kernel_of, options_of
from tilec.ir.rewrite import Liveness, after_definition, sweep
from tilec.ir.traverse import (
    blocks_of,
    body_of,
    constant_of,
    owner_of,
    producer,
    sources_of,
    targets_of,
    terminator,
    uses,
    values_in,
    walk,
)
from tilec.ir.types import element_name, named, with_element
from tilec.passes.analysis.memory import ATOMICS
from tilec.passes.registry import tile_pass

_NEARBY = (
    "tile.splat", "tile.item", "tile.broadcast", "tile.reshape", "tile.permute", "tile.slice", "tile.concat",
    "tile.gather", "tile.hint", "arith.select", "arith.addi", "arith.subi", "arith.minsi", "arith.maxsi",
)  # fmt: skip
"""What these make of an offset is still an offset."""
_QUOTIENTS = ("arith.divsi", "arith.shrsi")
_WIDENED = (*_NEARBY, *_QUOTIENTS, "arith.muli", "arith.shli", "arith.ori", "arith.xori", "math.absi", "arith.divui")
"""A kernel's own unsigned values come through a cast, so an unsigned quotient here counts a loop's trips."""


@tile_pass
def widen_offsets(module: ir.Module) -> None:
    """Compute addresses in 64 bits, for very large arrays."""
    if not options_of(module).wide_offsets:
        return
    kernel = kernel_of(module)
    wide = _wide_values(kernel)
    ordered = [value for value in values_in(kernel) if value in wide]
    earlier_users = {value: uses(value) for value in ordered}
    inputs = [place for value in ordered for place in _inputs(value)]
    for value in ordered:
        value.set_type(with_element(value, named("i64")))
    for op, index in inputs:
        _extend(op, index)
    takes_wide = set(inputs)
    for value in ordered:
        for op, index in earlier_users[value]:
            if (op, index) not in takes_wide:
                _serve(value, op, index)
    sweep(kernel)


def _is_loop_index(value: ir.Value) -> bool:
    return bool((loop := owner_of(value)).name == "scf.for" and value == body_of(loop).arguments[0])


def _inputs(value: ir.Value) -> list[tuple[ir.Operation, int]]:
    """The operands that must have the same width as a value."""
    op = owner_of(value)
    if _is_loop_index(value):
        return [(op, index) for index in range(3)]
    if len(op.regions):
        ends = (op, *map(terminator, blocks_of(op)))
        return [(end, index) for end in ends for index in range(len(end.operands)) if value in targets_of(end, index)]
    operands = list(op.operands)[:1] if op.name == "tile.gather" else op.operands
    return [(op, index) for index, operand in enumerate(operands) if element_name(operand) != "i1"]


def _is_alignment_mask(value: ir.Value) -> bool:
    """Whether it is negative or written as such, as in `at & -16` and `at & ~(size - 1)`."""
    if op := producer(value, "tile.splat", "tile.broadcast"):
        return _is_alignment_mask(op.operands[0])
    if op := producer(value, "arith.subi", "arith.xori"):
        return constant_of(op.operands[0]) == 0 if op.name == "arith.subi" else -1 in map(constant_of, op.operands)
    return (constant_of(value) or 0) < 0


def _can_widen(value: ir.Value) -> bool:
    if rounding := producer(value, "arith.andi"):
        return any(map(_is_alignment_mask, rounding.operands))
    if remainder := producer(value, "arith.remsi"):  # No hash of 32 bits needs a divisor of 64.
        splat = producer(remainder.operands[1], "tile.splat")
        divisor = splat.operands[0] if splat else remainder.operands[1]
        is_small = producer(divisor, "arith.extsi") or abs(constant_of(divisor) or 2**31) < 2**31
        return element_name(divisor) == "i64" and not is_small
    return bool(sources_of(value) or _is_loop_index(value) or producer(value, *_WIDENED))


def _is_signed_comparison(op: ir.Operation) -> bool:
    return bool(op.name == "arith.cmpi" and not INTEGER_PREDICATES[attribute(op, "predicate")].startswith("u"))


def _wide_values(kernel: ir.Operation) -> set[ir.Value]:
    wide: set[ir.Value] = set()
    seen: set[ir.Value] = set()

    def widen_behind(*work_list: ir.Value) -> None:
        work = list(work_list)
        while work:
            if (value := work.pop()) in seen or element_name(value) not in ("i32", "i64"):
                continue
            seen.add(value)
            if _can_widen(value):
                if element_name(value) == "i32":
                    wide.add(value)
                for op, index in _inputs(value):
                    work += [op.operands[index], *targets_of(op, index)]
            elif extension := producer(value, "arith.extsi"):
                work += extension.operands

    def is_offset(value: ir.Value) -> bool:
        op = producer(value, *_NEARBY, *_QUOTIENTS, "arith.extsi")
        return value in wide or (op is not None and any(operand in offsets for operand in op.operands))

    accesses = walk(kernel, "tile.load", "tile.store", "tile.copy", *ATOMICS)
    guards = Liveness(values=[op.operands[1] for op in accesses]).ops
    widen_behind(*(op.operands[1] for op in walk(kernel, "tile.addptr")))
    # A mask that needs a bound of 64 bits is comparing an offset, even one that it computes anew.
    for op in filter(_is_signed_comparison, guards):
        if element_name(op.operands[0]) == "i64":
            widen_behind(*op.operands)
    count = -1
    while count != len(wide):
        count, offsets = len(wide), set[ir.Value]()
        for value in values_in(kernel):
            if element_name(value) in ("i32", "i64") and is_offset(value):
                offsets.add(value)
        for op in walk(kernel, "arith.cmpi", "scf.for", "arith.remsi", *_QUOTIENTS):
            if op.name == "scf.for":
                if offsets.intersection(list(op.operands)[:2]):
                    widen_behind(body_of(op).arguments[0])
            elif op.name == "arith.cmpi":
                if _is_signed_comparison(op) and offsets.intersection(op.operands):
                    widen_behind(*op.operands)
            elif op.operands[0] in wide:
                wide.add(op.result)
    return wide


def _extend(op: ir.Operation, index: int) -> None:
    with builder.before(op):
        op.operands[index] = builder.resize(op.operands[index], named("i64"))


def _serve(value: ir.Value, user: ir.Operation, index: int) -> None:
    if user.name == "arith.extsi":
        user.result.replace_all_uses_with(value)
    elif _is_signed_comparison(user):
        _extend(user, 1 - index)
    elif user.name != "tile.addptr":
        with after_definition(value), user.location:
            user.operands[index] = builder.resize(value, named("i32"))
