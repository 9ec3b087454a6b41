"""When an argument spans 2**31 elements or more, does the arithmetic that feeds an address in 64 bits.

Comparisons and extensions of such a value see all of its bits. Any other user sees the low 32, as before.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.module import kernel_of, options_of
from tilec.ir.rewrite import after_definition, sweep
from tilec.ir.traverse import blocks_of, owner_of, producer, sources_of, targets_of, terminator, uses, values_in, walk
from tilec.ir.types import element_name, named, with_element
from tilec.passes.registry import tile_pass

_EXACT = (
    "tile.splat", "tile.broadcast", "tile.reshape", "tile.permute", "tile.hint", "arith.select",
    "arith.addi", "arith.subi", "arith.muli", "arith.shli", "arith.minsi", "arith.maxsi",
)  # fmt: skip
# What feeds these may be a hash that is meant to wrap, so it stays narrow unless an address needs it for itself.
_FOLLOWING = ("arith.divsi", "arith.remsi")
_SIGNED_OR_EQUALITY = range(6)


@tile_pass
def widen_offsets(module: ir.Module) -> None:
    """Compute addresses in 64 bits, for very large arrays."""
    if not options_of(module).wide_offsets:
        return
    kernel = kernel_of(module)
    wide = _feeding_addresses(kernel)
    ordered = [value for value in values_in(kernel) if value in wide]
    earlier_users = {value: uses(value) for value in ordered}
    for value in ordered:
        value.set_type(with_element(value, named("i64")))
    for value in ordered:
        for op, index in _inputs(value):
            _extend(op, index)
    takes_wide = {(op, index) for value in ordered for op, index in _inputs(value)}
    for value in ordered:
        for op, index in earlier_users[value]:
            if (op, index) not in takes_wide:
                _serve(value, op, index)
    sweep(kernel)


def _inputs(value: ir.Value) -> list[tuple[ir.Operation, int]]:
    """The operands that must have the same width as a value."""
    op = owner_of(value)
    if len(op.regions):
        ends = (op, *map(terminator, blocks_of(op)))
        return [(end, index) for end in ends for index in range(len(end.operands)) if value in targets_of(end, index)]
    return [(op, index) for index, operand in enumerate(op.operands) if element_name(operand) != "i1"]


def _feeding_addresses(kernel: ir.Operation) -> set[ir.Value]:
    wide: set[ir.Value] = set()
    seen: set[ir.Value] = set()
    work = [op.operands[1] for op in walk(kernel, "tile.addptr")]
    while work:
        if (value := work.pop()) in seen or element_name(value) not in ("i32", "i64"):
            continue
        seen.add(value)
        if sources_of(value) or producer(value, *_EXACT):
            if element_name(value) == "i32":
                wide.add(value)
            for op, index in _inputs(value):
                work += [op.operands[index], *targets_of(op, index)]
        elif extension := producer(value, "arith.extsi"):
            work += extension.operands
    for op in walk(kernel, *_FOLLOWING):
        if op.operands[0] in wide:
            wide.add(op.result)
    return wide


def _extend(op: ir.Operation, index: int) -> None:
    with builder.before(op):
        op.operands[index] = builder.resize(op.operands[index], named("i64"))


def _serve(value: ir.Value, user: ir.Operation, index: int) -> None:
    if user.name == "arith.extsi":
        user.result.replace_all_uses_with(value)
    elif user.name == "arith.cmpi" and user.attributes["predicate"].value in _SIGNED_OR_EQUALITY:
        _extend(user, 1 - index)
    elif user.name != "tile.addptr":
        with after_definition(value), user.location:
            user.operands[index] = builder.resize(value, named("i32"))
