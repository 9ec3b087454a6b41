"""A program's place in the grid, its barriers, and its messages."""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import nvvm

from tilec.backend.lowering.context import Context, lowers, points_of
from tilec.backend.lowering.emitter import Index, parsed
from tilec.errors import SourceLocation
from tilec.ir.declare import attribute
from tilec.ir.locations import source_location
from tilec.ir.types import bits_of, element_name, is_float, is_pointer, is_tile, layout_of, named


def _in_grid(lower: Context, register: str, axis: int) -> ir.Value:
    blocks = lower.special(f"{register}.{'xyz'[axis]}")
    return lower.emit.value(lower.emit.div(blocks, lower.blocks_per_program if axis == 0 else 1))


@lowers("tile.program_id", "tile.block_id")
def _program_id(lower: Context, op: ir.Operation) -> None:
    lower.define(op.result, [_in_grid(lower, "ctaid", attribute(op, "axis", 0))])


@lowers("tile.num_programs", "tile.num_blocks")
def _num_programs(lower: Context, op: ir.Operation) -> None:
    axis, is_passed = attribute(op, "axis", 0), lower.grid and op.name == "tile.num_programs"
    lower.define(op.result, [lower.grid[axis] if is_passed else _in_grid(lower, "nctaid", axis)])


@lowers("tile.consumer_id")
def _consumer_id(lower: Context, op: ir.Operation) -> None:
    lower.define(op.result, [lower.emit.value(lower.team.copy)])


@lowers("tile.barrier")
def _barrier(lower: Context, op: ir.Operation) -> None:
    lower.sync()


@lowers("tile.grid_dependency")
def _grid_dependency(lower: Context, op: ir.Operation) -> None:
    if lower.options.is_hopper:  # Before Hopper, kernels never overlap.
        lower.emit.build(nvvm.griddepcontrol, getattr(nvvm.GridDepActionKind, attribute(op, "action")))


def _string(lower: Context, text: str) -> ir.Value:
    symbol = f"text_{len(lower.declarations)}"
    escaped = "".join(f"\\{byte:02X}" for byte in text.replace("\0", "").encode(errors="replace") + b"\0")
    lower.declarations[symbol] = f'llvm.mlir.global internal constant @{symbol}("{escaped}") {{addr_space = 0 : i32}}'
    return lower.emit.nullary("llvm.mlir.addressof", named("!llvm.ptr"), global_name=parsed(f"@{symbol}"))


def _promoted(lower: Context, source: ir.Value, value: ir.Value, is_unsigned: bool) -> ir.Value:
    """To 64 bits, which printf can take of every kind."""
    emit = lower.emit
    if is_pointer(source):
        return emit.pure("llvm.ptrtoint", [value], emit.i64)
    if bits_of(source) == 64:
        return value
    if is_float(source) and not element_name(source).startswith("f8"):
        return emit.pure("arith.extf", [value], named("f64"))
    return emit.pure("arith.extui" if is_unsigned or bits_of(source) == 1 else "arith.extsi", [value], emit.i64)


def _printf(lower: Context, format_: ir.Value, arguments: Sequence[Index], buffer: ir.Value) -> None:
    emit = lower.emit
    for index, argument in enumerate(arguments):
        value = emit.value(argument)
        wide = emit.pure("arith.extui", [value], emit.i64) if value.type == emit.i32 else value
        emit.store(emit.offset(buffer, 8 * index), wide, 8)
    lower.call("vprintf", [format_, buffer], emit.i32)


@lowers("tile.print")
def _print(lower: Context, op: ir.Operation) -> None:
    emit, prefix = lower.emit, attribute(op, "prefix").replace("%", "%%")
    if prefix and op.operands:
        prefix = prefix.rstrip(": ") + ": "
    program = [_in_grid(lower, "ctaid", axis) for axis in range(3)]
    buffer = emit.cell(emit.i64, 4 + max((len(points_of(value)[0]) for value in op.operands), default=0))
    if not op.operands:
        with emit.when(emit.compare("eq", lower.team.thread, 0)):
            _printf(lower, _string(lower, f"pid (%lld, %lld, %lld) {prefix}\n"), program, buffer)
    for number, value in enumerate(op.operands):
        is_unsigned, is_hex = number in attribute(op, "unsigned"), attribute(op, "hex") or is_pointer(value)
        kind = "0x%llx" if is_hex else "%f" if is_float(value) else "%llu" if is_unsigned else "%lld"
        origin = lower.thread_origin(layout_of(value)) if is_tile(value) else ()
        label = f"(operand {number}) " * (len(op.operands) > 1)
        index = ", ".join(["%lld"] * len(origin))
        format_ = _string(lower, f"pid (%lld, %lld, %lld) idx ({index}) {prefix}{label}{kind}\n")
        with emit.when(lower.owns(value)):
            for point in points_of(value):
                element = lower[value][point]
                if is_hex:
                    (word,) = lower.pack.words([element])
                    element = word if word.type == emit.i64 else emit.pure("arith.extui", [word], emit.i64)
                else:
                    element = _promoted(lower, value, element, is_unsigned)
                _printf(lower, format_, [*program, *map(emit.add, origin, point), element], buffer)


@lowers("tile.assert")
def _assert(lower: Context, op: ir.Operation) -> None:
    emit, where = lower.emit, source_location(op) or SourceLocation("unknown", 0)
    holds = emit.value(emit.both(*lower[op.operands[0]].elements), emit.i1)
    texts = [_string(lower, text) for text in (attribute(op, "message"), where.file, "kernel")]
    with emit.when(emit.both(emit.arith("xori", holds, 1), lower.owns(op.operands[0]))):
        lower.call("__assertfail", [*texts[:2], emit.value(where.line), texts[2], emit.constant(1, emit.i64)], None)
