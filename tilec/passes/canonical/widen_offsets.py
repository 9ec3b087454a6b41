"""Computes addresses in 64 bits, when an argument spans 2**31 elements or more.

    %offset = arith.muli %row, %pitch : i32  ->  %row_1 = arith.extsi %row : i32 to i64
    %at = tile.addptr %x, %offset                %offset = arith.muli %row_1, %pitch_1 : i64
                                                 %at = tile.addptr %x, %offset

Comparisons, loop bounds, quotients and extensions of a widened value see all of its bits. Any other user sees the low
32. A hash is meant to wrap, and is brought into range by `%`, by `&` with a mask, or by an unsigned operation. So what
feeds those ops stays narrow, unless it also feeds an address directly.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import Op, Trait
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import Access, AddPtr, Broadcast, Gather, Splat
from tilec.ir.rewrite import BackwardSlice, after_definition, replace_uses, set_type, sweep
from tilec.ir.traverse import (
    applies,
    arithmetic_of,
    blocks_of,
    constant_of,
    owner_of,
    producer,
    scalar_behind,
    targets_of,
    terminator,
    uses,
    values_in,
    walk,
)
from tilec.ir.types import element_name, named, with_element
from tilec.ir.upstream import CompareIntegers, Control, For, If, Loop, Operator
from tilec.passes.registry import Invariant, tile_pass

_ADDITIVE: tuple[Operator, ...] = ("select", "addi", "subi", "minsi", "maxsi")
_QUOTIENTS: tuple[Operator, ...] = ("divsi", "shrsi")
_MULTIPLICATIVE: tuple[Operator, ...] = ("muli", "shli", "ori", "xori", "absi", "divui")
"""A user's unsigned values reach an address through a cast, so a `divui` found here is a loop's trip count."""


def _still_narrow(module: ir.Module) -> Op | None:
    narrow = _wide_values(kernel_of(module)) if options_of(module).wide_offsets else set()
    return next((owner_of(value) for value in values_in(kernel_of(module)) if value in narrow), None)


@tile_pass(ensures=Invariant("offsets of 64 bits, as an array is very large", _still_narrow, is_lasting=True))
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
        set_type(value, with_element(value, named("i64")))
    for op, index in inputs:
        _extend(op, index)
    takes_wide = set(inputs)
    for value in ordered:
        for op, index in earlier_users[value]:
            if (op, index) not in takes_wide:
                _adapt_user(value, op, index)
    sweep(kernel)


def _is_loop_index(value: ir.Value) -> bool:
    return isinstance(loop := owner_of(value), For) and bool(value == loop.index)


def _inputs(value: ir.Value) -> list[tuple[Op, int]]:
    """The operands that must have the same width as a value."""
    op = owner_of(value)
    if _is_loop_index(value):
        return [(op, index) for index in range(3)]
    if isinstance(op, Control):
        ends = (op, *map(terminator, blocks_of(op)))
        return [(end, index) for end in ends for index in range(len(end.operands)) if value in targets_of(end, index)]
    operands = [op.source] if isinstance(op, Gather) else op.operands
    return [(op, index) for index, operand in enumerate(operands) if element_name(operand) != "i1"]


def _is_alignment_mask(value: ir.Value) -> bool:
    """Whether it is negative or written as such, as in `at & -16` and `at & ~(size - 1)`."""
    if op := producer(value, Splat, Broadcast):
        return _is_alignment_mask(op.operands[0])
    if sum_ := arithmetic_of(value, "subi", "xori"):
        return constant_of(sum_.lhs) == 0 if sum_.operator == "subi" else -1 in map(constant_of, sum_.operands)
    return (constant_of(value) or 0) < 0


def _keeps_offset(op: Op) -> bool:
    """Whether its result is still an offset, and not a hash, when an operand is an offset."""
    return op.has(Trait.COPIES_ELEMENTS) or isinstance(op, Gather) or applies(op, *_ADDITIVE, *_QUOTIENTS)


def _can_widen(value: ir.Value) -> bool:
    op = owner_of(value)
    if applies(op, "andi"):
        return any(map(_is_alignment_mask, op.operands))
    if applies(op, "remsi"):  # With a divisor that needs 64 bits, this is not reducing a 32-bit hash.
        divisor = scalar_behind(op.rhs)
        is_small = arithmetic_of(divisor, "extsi") or abs(constant_of(divisor) or 2**31) < 2**31
        return element_name(divisor) == "i64" and not is_small
    return isinstance(op, Loop | If) or _keeps_offset(op) or applies(op, *_MULTIPLICATIVE)


def _is_signed_comparison(op: Op) -> bool:
    return isinstance(op, CompareIntegers) and not op.predicate.startswith("u")


def _wide_values(kernel: Op) -> set[ir.Value]:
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
            elif extension := arithmetic_of(value, "extsi"):
                work += extension.operands

    def is_offset(value: ir.Value) -> bool:
        op = owner_of(value)
        return value in wide or ((_keeps_offset(op) or applies(op, "extsi")) and not offsets.isdisjoint(op.operands))

    guards = BackwardSlice(values=[op.mask for op in walk(kernel, Access)]).ops
    widen_behind(*(op.offset for op in walk(kernel, AddPtr)))
    # What a mask compares with a 64-bit bound is an offset too, even if no address uses that very value.
    for op in filter(_is_signed_comparison, guards):
        if element_name(op.operands[0]) == "i64":
            widen_behind(*op.operands)
    count = -1
    while count != len(wide):
        count, offsets = len(wide), set[ir.Value]()
        for value in values_in(kernel):
            if element_name(value) in ("i32", "i64") and is_offset(value):
                offsets.add(value)
        for op in walk(kernel):
            if isinstance(op, For) and offsets.intersection([op.start, op.stop]):
                widen_behind(op.index)
            elif _is_signed_comparison(op) and offsets.intersection(op.operands):
                widen_behind(*op.operands)
            elif applies(op, "remsi", *_QUOTIENTS) and op.lhs in wide:
                wide.add(op.result)
    return wide


def _extend(op: Op, index: int) -> None:
    with builder.before(op):
        op.set_operand(index, builder.resize(op.operands[index], named("i64")))


def _adapt_user(value: ir.Value, user: Op, index: int) -> None:
    if applies(user, "extsi"):
        replace_uses(user.result, value)
    elif _is_signed_comparison(user):
        _extend(user, 1 - index)
    elif not isinstance(user, AddPtr):
        with after_definition(value), user.location:
            user.set_operand(index, builder.resize(value, named("i32")))
