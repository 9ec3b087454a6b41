"""A user's inline PTX."""

from collections.abc import Sequence

from mlir import ir

from tilec.backend.lowering.context import Context, lowers, points_of
from tilec.backend.lowering.packing import register_type, width_of
from tilec.errors import CompilationError
from tilec.ir.locations import source_location
from tilec.ir.ops import InlinePtx
from tilec.ir.types import bits_of, named
from tilec.layout.registers import Point, placed

_IMMEDIATES = "n", "i"


@lowers(InlinePtx)
def _inline_ptx(lower: Context, op: InlinePtx) -> None:
    emit, pack, count = lower.emit, lower.pack, op.pack
    points, constraints = _in_runs(op), op.constraints.replace(" ", "").split(",")
    size, columns = len(points), [[lower[operand][point] for point in points] for operand in op.inputs]
    shapes = [_registers_for(register_type(result), count) for result in op.outputs]
    expected = sum(map(len, shapes)), sum(len(_registers_for(register_type(x), count)) for x in op.inputs)
    given = sum(c.startswith("=") for c in constraints), sum(c[:1] not in ("=", "~", "") for c in constraints)
    if given != expected:
        message = "the constraints name {} outputs and {} inputs, but the values need {} and {} registers"
        raise CompilationError(message.format(*given, *expected), source_location(op))
    letters = [constraint.lstrip("=&") for constraint in constraints if constraint[:1] not in ("~", "")]
    letters = [letters[int(c)] if c.isdigit() and int(c) < given[0] else c for c in letters]
    types, of_inputs = [_type_for(op, letter) for letter in letters[: given[0]]], letters[given[0] :]
    outputs: list[list[ir.Value]] = [[] for _ in op.outputs]
    for start in range(0, size, count):
        groups = [[column[min(start + i, size - 1)] for i in range(count)] for column in columns]
        words = [word for group in groups for word in _to_registers(lower, group)]
        inputs = [
            word if letter in _IMMEDIATES else _fit(lower, word, _type_for(op, letter))
            for word, letter in zip(words, of_inputs, strict=True)
        ]
        found = iter(emit.ptx(op.text, constraints, inputs, types, op.pure))
        for result, shape, output in zip(op.outputs, shapes, outputs, strict=True):
            output += pack.unpack([_fit(lower, next(found), word) for word in shape], register_type(result))[:count]
    for result, output in zip(op.outputs, outputs, strict=True):
        lower.define_by(result, dict(zip(points, output, strict=False)).__getitem__)


def _in_runs(op: InlinePtx) -> Sequence[Point]:
    """A thread's points, in an order that keeps the neighbours along the op's axis together."""
    points = points_of(op.outputs[0])
    return points if op.along < 0 else sorted(points, key=lambda point: (placed(point, op.along, 0), point[op.along]))


def _registers_for(element: ir.Type, count: int) -> list[ir.Type]:
    width = width_of(element)
    word = min(max(width, 4), 1 << (width * count - 1).bit_length())
    return [named(f"i{8 * word}")] * -(-width * count // word)


def _to_registers(lower: Context, values: list[ir.Value]) -> list[ir.Value]:
    room = sum(map(width_of, _registers_for(values[0].type, len(values)))) // width_of(values[0].type)
    return lower.pack.words(values + values[-1:] * (room - len(values)))


def _type_for(op: InlinePtx, letter: str) -> ir.Type:
    types = {"b": "i1", "c": "i16", "h": "i16", "r": "i32", "f": "f32", "l": "i64", "d": "f64"}
    if letter not in types:
        message = (
            f"unknown constraint {letter!r}: use one of {', '.join(types)}; for an input, also n or an output's number"
        )
        raise CompilationError(message, source_location(op))
    return named(types[letter])


def _fit(lower: Context, value: ir.Value, type_: ir.Type) -> ir.Value:
    """The same low bits in another kind of register. LLVM ends the process if a constraint and a type disagree."""
    word, bits = lower.pack.bitcast(value, named(f"i{bits_of(value)}")), bits_of(type_)
    if bits != bits_of(value):
        word = lower.emit.pure("arith.extui" if bits > bits_of(value) else "arith.trunci", [word], named(f"i{bits}"))
    return lower.pack.bitcast(word, type_)
