"""The ops that the frontend emits. Arithmetic and control flow are upstream's `arith`, `math`, `scf` and `func`.

Nothing broadcasts implicitly, and a constant tile is a `tile.splat` of a scalar constant.
"""

from typing import TypeAlias

from mlir import ir

from tilec.ir.declare import Attribute, Effect, attribute, declare, one_of, require
from tilec.ir.types import element_name, element_of, is_integer, is_pointer, is_tile, pointee_of, shape_of, size_of

Op: TypeAlias = ir.Operation
Value: TypeAlias = ir.Value

_AXIS = Attribute(int)
_COMBINER = Attribute(ir.FlatSymbolRefAttr)
_EVICT = one_of("", "evict_first", "evict_last", default="")
_ORDER = one_of("relaxed", "acquire", "release", "acq_rel", default="acq_rel")
_SCOPE = one_of("cta", "gpu", "sys", default="gpu")
VECTOR = Attribute(int, 1)
ALONG = Attribute(int, 0)
CONTIGUOUS = Attribute(int, 1)

DOT_ACCUMULATORS = {
    "f16": ("f32", "f16"),
    "bf16": ("f32",),
    "f32": ("f32",),
    "f64": ("f64",),
    "i8": ("i32",),
    "f8E4M3FN": ("f32",),
    "f8E5M2": ("f32",),
}


def same_shape(*values: Value) -> None:
    require(len({shape_of(value) for value in values}) <= 1, "shapes must agree")


def same_element(*values: Value) -> None:
    require(len({element_of(value) for value in values}) <= 1, "element types must agree")


def check_access(pointer: Value, mask: Value, *data: Value) -> None:
    require(is_pointer(pointer), "the address must be a pointer or a tile of pointers")
    require(element_name(mask) == "i1", "the mask must be of i1")
    require(all(element_of(value) == pointee_of(pointer) for value in data), "the data must have the pointee's type")
    same_shape(pointer, mask, *data)


def check_product(a: Value, b: Value, accumulator: Value) -> None:
    shapes = [shape_of(value) for value in (a, b, accumulator)]
    require({len(shape) for shape in shapes} in ({2}, {3}), "operands must all have rank 2, or all rank 3")
    *batch, m, n = shapes[2]
    k = shapes[0][-1]
    require(shapes[:2] == [(*batch, m, k), (*batch, k, n)], "shapes must be m x k, k x n and m x n")
    require(element_of(a) == element_of(b) or all(element_name(x).startswith("f8") for x in (a, b)), "a and b differ")
    require(element_name(accumulator) in DOT_ACCUMULATORS.get(element_name(a), ()), "wrong accumulator type")


def _axis(op: Op, tile: Value) -> int:
    axis: int = attribute(op, "axis")
    require(0 <= axis < len(shape_of(tile)), "the axis is out of range")
    return axis


def _without(value: Value, axis: int) -> tuple[int, ...]:
    return shape_of(value)[:axis] + shape_of(value)[axis + 1 :]


def _check_combination(op: Op, tiles: list[Value], results: list[Value]) -> int:
    require(tiles and len(tiles) == len(results), "there must be one result for each tile")
    same_shape(*tiles)
    elements = [element_of(tile) for tile in tiles]
    require(elements == [element_of(result) for result in results], "element types must agree")
    module = op
    while module.parent is not None:
        module = module.parent
    symbols, name = ir.SymbolTable(module), attribute(op, "combiner")
    require(name in symbols and symbols[name].operation.name == "func.func", f"there is no function @{name}")
    signature = ir.FunctionType.get(elements * 2, elements)
    require(symbols[name].attributes["function_type"].value == signature, f"the combiner must be {signature}")
    return _axis(op, tiles[0])


@declare("", "id: i32", axis=_AXIS)
def program_id(op: Op, result: Value) -> None:
    """This program's index along an axis of the grid."""
    require(0 <= attribute(op, "axis") < 3, "the axis must be 0, 1 or 2")


@declare("", "count: i32", axis=_AXIS)
def num_programs(op: Op, result: Value) -> None:
    """The grid's extent along an axis."""
    program_id(op, result)


@declare("", "result: tile", start=Attribute(int, 0))
def arange(op: Op, result: Value) -> None:
    """Consecutive integers from `start`."""
    require(len(shape_of(result)) == 1 and element_name(result) == "i32", "the result must be a row of i32")


@declare("scalar: any", "result: tile")
def splat(op: Op, scalar: Value, result: Value) -> None:
    """A tile that holds one scalar everywhere."""
    require(scalar.type == element_of(result), "the operand must be a scalar of the result's element type")


@declare("source: tile", "scalar: any")
def item(op: Op, source: Value, scalar: Value) -> None:
    """The only element of a tile."""
    require(size_of(source) == 1 and scalar.type == element_of(source), "the tile must hold one such element")


@declare("source: tile", "result: tile")
def broadcast(op: Op, source: Value, result: Value) -> None:
    """Repeats a tile along its axes of extent 1."""
    before, after = shape_of(source), shape_of(result)
    require(len(before) == len(after), "ranks must agree")
    require(all(old in (1, new) for old, new in zip(before, after, strict=True)), "only an extent of 1 can grow")
    same_element(source, result)


@declare("source: tile", "result: tile")
def reshape(op: Op, source: Value, result: Value) -> None:
    """The same elements, in row-major order, under another shape."""
    require(size_of(source) == size_of(result), "sizes must agree")
    same_element(source, result)


@declare("source: tile", "result: tile", order=Attribute(tuple))
def permute(op: Op, source: Value, result: Value) -> None:
    """Axis `i` of the result is axis `order[i]` of the source."""
    order, shape = attribute(op, "order"), shape_of(source)
    require(sorted(order) == list(range(len(shape))), "the order must name each axis once")
    require(shape_of(result) == tuple(shape[axis] for axis in order), "the result must have the permuted shape")
    same_element(source, result)


@declare("source: tile", "result: tile", axis=_AXIS, start=Attribute(int), step=Attribute(int, 1))
def slice_(op: Op, source: Value, result: Value) -> None:
    """Along `axis`, element `i` of the result is element `start + i * step` of the source."""
    axis, start, step = _axis(op, source), attribute(op, "start"), attribute(op, "step")
    require(_without(source, _axis(op, result)) == _without(result, axis), "the other extents must agree")
    ends = (start, start + (shape_of(result)[axis] - 1) * step)
    require(all(0 <= end < shape_of(source)[axis] for end in ends), "the slice leaves the tile")
    same_element(source, result)


@declare("first: tile, second: tile", "result: tile", axis=_AXIS)
def concat(op: Op, first: Value, second: Value, result: Value) -> None:
    """One tile after the other along `axis`."""
    require(len({_without(value, _axis(op, value)) for value in (first, second, result)}) == 1, "extents must agree")
    axis = _axis(op, result)
    require(shape_of(first)[axis] + shape_of(second)[axis] == shape_of(result)[axis], "extents must add up")
    same_element(first, second, result)


@declare("source: tile, index: tile", "result: tile", axis=_AXIS)
def gather(op: Op, source: Value, index: Value, result: Value) -> None:
    """NumPy's `take_along_axis`. An index outside the tile is clamped to it."""
    require(element_name(index) == "i32", "the index must be of i32")
    require(_without(source, _axis(op, source)) == _without(index, _axis(op, index)), "the other extents must agree")
    same_shape(index, result)
    same_element(source, result)


@declare("source: tile", "result: tile")
def histogram(op: Op, source: Value, result: Value) -> None:
    """How often each index of the result occurs in the source. Other values are not counted."""
    for row in (source, result):
        require(element_name(row) == "i32" and len(shape_of(row)) == 1, "it takes and gives a row of i32")


@declare("pointer: any, offset: any", "result: any")
def addptr(op: Op, pointer: Value, offset: Value, result: Value) -> None:
    """Moves a pointer by a signed count of elements."""
    require(is_pointer(pointer) and result.type == pointer.type, "the result must have the pointer's type")
    require(element_name(offset) in ("i32", "i64"), "the offset must be of i32 or i64")
    same_shape(pointer, offset)


@declare("source: any", "result: any")
def ptr_cast(op: Op, source: Value, result: Value) -> None:
    """The same address as another pointer, or as an i64, or back."""
    require({element_name(source), element_name(result)} in ({"ptr"}, {"ptr", "i64"}), "it casts pointers and i64")
    same_shape(source, result)


@declare("source: any", "result: any", kind=one_of("multiple_of", "contiguous", "constant"), values=Attribute(tuple))
def hint(op: Op, source: Value, result: Value) -> None:
    """The operand, with the user's promise about it: one value for each axis, or one for a scalar."""
    require(source.type == result.type and (is_integer(source) or is_pointer(source)), "it takes integers or pointers")
    values = attribute(op, "values")
    require(len(values) == max(len(shape_of(source)), 1) and min(values) > 0, "it needs a positive value per axis")


@declare(
    "pointer: any, mask: any, other: any", "result: any", Effect.READ,
    cache=one_of("", "ca", "cg", "cs", "cv", default=""), evict=_EVICT, volatile=Attribute(bool, False),
    vector=VECTOR, along=ALONG, contiguous=CONTIGUOUS, constant=Attribute(tuple, ()),
)  # fmt: skip
def load(op: Op, pointer: Value, mask: Value, other: Value, result: Value) -> None:
    """Reads global memory where the mask holds, else gives `other`. `vector` elements `along` an axis move at once.

    Along each axis, runs of `constant` elements are the same, and are read once.
    """
    check_access(pointer, mask, other, result)
    runs = attribute(op, "constant")
    require(not runs or (len(runs) == len(shape_of(result)) and min(runs) > 0), "it needs a positive run per axis")


@declare(
    "pointer: any, mask: any, value: any", "", Effect.WRITE,
    cache=one_of("", "wb", "cg", "cs", "wt", default=""), evict=_EVICT, demand=one_of("", "tma", default=""),
    vector=VECTOR, along=ALONG, contiguous=CONTIGUOUS,
)  # fmt: skip
def store(op: Op, pointer: Value, mask: Value, value: Value) -> None:
    """Writes global memory where the mask holds. The kernel may `demand` TMA for it."""
    check_access(pointer, mask, value)


@declare(
    "pointer: any, mask: any, value: any", "old: any", Effect.WRITE,
    kind=one_of("add", "fadd", "max", "min", "umax", "umin", "fmax", "fmin", "and", "or", "xor", "xchg"),
    order=_ORDER, scope=_SCOPE, vector=VECTOR, along=ALONG, contiguous=CONTIGUOUS,
)  # fmt: skip
def atomic(op: Op, pointer: Value, mask: Value, value: Value, old: Value) -> None:
    """Updates each element once, indivisibly, and gives what it held; zero where the mask is off."""
    check_access(pointer, mask, value, old)
    kind = attribute(op, "kind")
    require(kind == "xchg" or kind.startswith("f") != is_integer(value), f"{kind} does not take this element type")


@declare("pointer: any, mask: any, expected: any, value: any", "old: any", Effect.WRITE, order=_ORDER, scope=_SCOPE)
def atomic_cas(op: Op, pointer: Value, mask: Value, expected: Value, value: Value, old: Value) -> None:
    """Stores `value` where memory has the bits of `expected`, and gives what it held."""
    check_access(pointer, mask, expected, value, old)


@declare("a: tile, b: tile, accumulator: tile", "result: tile", precision=one_of("tf32", "ieee", default="tf32"))
def dot(op: Op, a: Value, b: Value, accumulator: Value, result: Value) -> None:
    """`a @ b + accumulator`. Under tf32, f32 operands lose their low 13 bits."""
    check_product(a, b, accumulator)
    require(accumulator.type == result.type, "the result must have the accumulator's type")


@declare("*tiles: tile", "*results: any", axis=_AXIS, combiner=_COMBINER)
def reduce(op: Op, tiles: list[Value], results: list[Value]) -> None:
    """Folds an axis away, in any order, with a scalar function of (left..., right...). Rows give scalars."""
    axis = _check_combination(op, tiles, results)
    require(all(shape_of(result) == _without(tiles[0], axis) for result in results), "results must lack the axis")


@declare("*tiles: tile", "*results: tile", axis=_AXIS, combiner=_COMBINER, reverse=Attribute(bool, False))
def scan(op: Op, tiles: list[Value], results: list[Value]) -> None:
    """Inclusive prefixes along an axis. The combiner, of (earlier..., later...), need not commute."""
    _check_combination(op, tiles, results)
    same_shape(*tiles, *results)


@declare("*operands: any", "result: any", symbol=Attribute(str))
def extern(op: Op, operands: list[Value], result: Value) -> None:
    """Calls a pure libdevice function on each element."""
    symbol = attribute(op, "symbol")
    require(symbol.startswith("__nv_") and symbol.isidentifier(), "the symbol must be one of libdevice's")
    same_shape(*operands, result)


@declare(
    "*operands: any", "*results: any",
    text=Attribute(str), constraints=Attribute(str), pack=Attribute(int, 1), pure=Attribute(bool, True),
)  # fmt: skip
def inline_ptx(op: Op, operands: list[Value], results: list[Value]) -> None:
    """Runs PTX on `pack` elements at a time; elements narrower than 32 bits share a register."""
    require(results and attribute(op, "pack") > 0, "it needs a result and a positive pack")
    same_shape(*operands, *results)


@declare("", "", Effect.ORDERED)
def barrier(op: Op) -> None:
    """Waits for all the threads that run this code."""


@declare("", "", Effect.ORDERED, action=one_of("wait", "launch_dependents"))
def grid_dependency(op: Op) -> None:
    """Waits for the kernel before this one, or lets the next one start."""


@declare(
    "*values: any", "", Effect.ORDERED, prefix=Attribute(str), hex=Attribute(bool, False), unsigned=Attribute(tuple, ())
)
def print_(op: Op, values: list[Value]) -> None:
    """Prints each element on a line, after the program id and its index. `unsigned` lists such operands."""
    same_shape(*filter(is_tile, values))


@declare("condition: any", "", Effect.ORDERED, message=Attribute(str))
def assert_(op: Op, condition: Value) -> None:
    """Ends the kernel with a message unless every element is true."""
    require(element_name(condition) == "i1", "the condition must be of i1")
