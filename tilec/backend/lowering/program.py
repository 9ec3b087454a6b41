"""A program's place in the grid, its barriers, and its messages."""

from collections.abc import Sequence

from mlir import ir

from tilec.backend.lowering.context import Context, lowers, points_of
from tilec.backend.lowering.emitter import Index, parsed
from tilec.errors import SourceLocation
from tilec.ir.gpu_ops import BlockId, ConsumerId, NumBlocks
from tilec.ir.locations import source_location
from tilec.ir.ops import Assert, Barrier, GridDependency, NumPrograms, Print, ProgramId
from tilec.ir.types import bits_of, element_name, is_float, is_pointer, is_tile, layout_of, named


def _in_grid(lower: Context, register: str, axis: int) -> ir.Value:
    blocks = lower.special(f"{register}.{'xyz'[axis]}")
    return lower.emit.value(lower.emit.div(blocks, lower.blocks_per_program if axis == 0 else 1))


@lowers(ProgramId)
def _program_id(lower: Context, op: ProgramId) -> None:
    lower.define(op.result, [_in_grid(lower, "ctaid", op.axis)])


@lowers(BlockId)
def _block_id(lower: Context, op: BlockId) -> None:
    first = lower.emit.mul(_in_grid(lower, "ctaid", 0), lower.programs_per_block)
    lower.define(op.result, [lower.emit.add(first, lower.place_in_block)])


@lowers(NumPrograms)
def _num_programs(lower: Context, op: NumPrograms) -> None:
    lower.define(op.result, [lower.grid[op.axis] if lower.grid else _in_grid(lower, "nctaid", op.axis)])


@lowers(NumBlocks)
def _num_blocks(lower: Context, op: NumBlocks) -> None:
    lower.define(op.result, [lower.emit.mul(_in_grid(lower, "nctaid", 0), lower.programs_per_block)])


@lowers(ConsumerId)
def _consumer_id(lower: Context, op: ConsumerId) -> None:
    lower.define(op.result, [lower.emit.value(lower.team.copy)])


@lowers(Barrier)
def _barrier(lower: Context, op: Barrier) -> None:
    lower.sync()


@lowers(GridDependency)
def _grid_dependency(lower: Context, op: GridDependency) -> None:
    if lower.gpu.has_dependent_launch:  # Without it, kernels never overlap.
        lower.emit.op("nvvm.griddepcontrol", kind=parsed(f"#nvvm<grid_dep_action {op.action}>"))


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


@lowers(Print)
def _print(lower: Context, op: Print) -> None:
    emit, prefix = lower.emit, op.prefix.replace("%", "%%")
    if prefix and op.values:
        prefix = prefix.rstrip(": ") + ": "
    program = [_in_grid(lower, "ctaid", axis) for axis in range(3)]
    buffer = emit.cell(emit.i64, 4 + max((len(points_of(value)[0]) for value in op.values), default=0))
    if not op.values:
        with emit.when(emit.compare("eq", lower.team.thread, 0)):
            _printf(lower, _string(lower, f"pid (%lld, %lld, %lld) {prefix}\n"), program, buffer)
    for number, value in enumerate(op.values):
        is_unsigned, is_hex = number in op.unsigned, op.hex or is_pointer(value)
        kind = "0x%llx" if is_hex else "%f" if is_float(value) else "%llu" if is_unsigned else "%lld"
        origin = lower.thread_origin(layout_of(value)) if is_tile(value) else ()
        label = f"(operand {number}) " * (len(op.values) > 1)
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


@lowers(Assert)
def _assert(lower: Context, op: Assert) -> None:
    emit, where = lower.emit, source_location(op) or SourceLocation("unknown", 0)
    holds = emit.value(emit.both(*lower[op.condition].elements), emit.i1)
    texts = [_string(lower, text) for text in (op.message, where.file, "kernel")]
    with emit.when(emit.both(emit.arith("xori", holds, 1), lower.owns(op.condition))):
        lower.call("__assertfail", [*texts[:2], emit.value(where.line), texts[2], emit.constant(1, emit.i64)], None)
