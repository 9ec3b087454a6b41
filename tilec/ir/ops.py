"""The ops that the frontend emits. Arithmetic and control flow are upstream's `arith`, `math`, `scf` and `func`.

Nothing broadcasts implicitly, and a constant tile is a `tile.splat` of a scalar constant.
"""

from dataclasses import KW_ONLY
from typing import Any, Literal, TypeAlias

from mlir import ir

from tilec.ir.declare import (
    Effect,
    Op,
    Operand,
    Operands,
    Result,
    Results,
    Symbol,
    TileOperand,
    TileOperands,
    TileResult,
    Trait,
    require,
)
from tilec.ir.types import element_name, element_of, is_integer, is_pointer, is_tile, pointee_of, shape_of, size_of

Eviction: TypeAlias = Literal["", "evict_first", "evict_last"]

TF32_BITS = -(1 << 13)
"""The mask of the bits of an f32 that tf32 keeps."""
DOT_ACCUMULATORS = {
    "f16": ("f32", "f16"),
    "bf16": ("f32",),
    "f32": ("f32",),
    "f64": ("f64",),
    "i8": ("i32",),
    "f8E4M3FN": ("f32",),
    "f8E5M2": ("f32",),
}


def same_shape(*values: ir.Value) -> None:
    require(len({shape_of(value) for value in values}) <= 1, "shapes must agree")


def same_element(*values: ir.Value) -> None:
    require(len({element_of(value) for value in values}) <= 1, "element types must agree")


def _other_extents(value: ir.Value, axis: int) -> tuple[int, ...]:
    require(0 <= axis < len(shape_of(value)), "the axis is out of range")
    return shape_of(value)[:axis] + shape_of(value)[axis + 1 :]


class GridQuery(Op, abstract=True):
    axis: int
    result: Result = "i32"

    def check(self) -> None:
        require(0 <= self.axis < 3, "the axis must be 0, 1 or 2")


class ProgramId(GridQuery):
    """This program's index along an axis of the grid."""


class NumPrograms(GridQuery):
    """The grid's extent along an axis."""


class Arange(Op):
    """Consecutive integers from `start`."""

    result: TileResult
    start: int = 0

    def check(self) -> None:
        is_row = len(shape_of(self.result)) == 1
        require(is_row and element_name(self.result) == "i32", "the result must be a row of i32")


class Splat(Op, traits=[Trait.COPIES_ELEMENTS]):
    """A tile that holds one scalar everywhere."""

    scalar: Operand
    result: TileResult

    def check(self) -> None:
        require(
            self.scalar.type == element_of(self.result), "the operand must be a scalar of the result's element type"
        )


class Item(Op, traits=[Trait.COPIES_ELEMENTS]):
    """The only element of a tile."""

    source: TileOperand
    result: Result

    def check(self) -> None:
        is_one = size_of(self.source) == 1 and self.result.type == element_of(self.source)
        require(is_one, "the tile must hold one such element")


class Rearrangement(Op, abstract=True, traits=[Trait.COPIES_ELEMENTS]):
    """An element's coordinates alone say which element of the source it is."""

    source: TileOperand
    result: TileResult

    def check(self) -> None:
        same_element(self.source, self.result)
        self.check_shapes(shape_of(self.source), shape_of(self.result))

    def check_shapes(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        raise NotImplementedError


class Broadcast(Rearrangement):
    """Repeats a tile along its axes of extent 1."""

    def check_shapes(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        require(len(before) == len(after), "ranks must agree")
        require(all(old in (1, new) for old, new in zip(before, after)), "only an extent of 1 can grow")


class Reshape(Rearrangement):
    """The same elements, in row-major order, under another shape."""

    def check_shapes(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        require(size_of(self.source) == size_of(self.result), "sizes must agree")


class Permute(Rearrangement):
    """Axis `i` of the result is axis `order[i]` of the source."""

    order: tuple[int, ...]

    def check_shapes(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        require(sorted(self.order) == list(range(len(before))), "the order must name each axis once")
        require(after == tuple(before[axis] for axis in self.order), "the result must have the permuted shape")


class Slice(Rearrangement):
    """Along `axis`, element `i` of the result is element `start + i * step` of the source."""

    axis: int
    start: int
    step: int = 1

    def check_shapes(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        others = {_other_extents(tile, self.axis) for tile in (self.source, self.result)}
        require(len(others) == 1, "the other extents must agree")
        ends = (self.start, self.start + (after[self.axis] - 1) * self.step)
        require(all(0 <= end < before[self.axis] for end in ends), "the slice leaves the tile")


class Concat(Op, traits=[Trait.COPIES_ELEMENTS]):
    """One tile after the other along `axis`."""

    first: TileOperand
    second: TileOperand
    result: TileResult
    axis: int

    def check(self) -> None:
        tiles = self.first, self.second, self.result
        require(len({_other_extents(tile, self.axis) for tile in tiles}) == 1, "extents must agree")
        first, second, both = (shape_of(tile)[self.axis] for tile in tiles)
        require(first + second == both, "extents must add up")
        same_element(*tiles)


class Gather(Op):
    """NumPy's `take_along_axis`. An index outside the tile is clamped to it."""

    source: TileOperand
    index: TileOperand
    result: TileResult
    axis: int

    def check(self) -> None:
        require(element_name(self.index) == "i32", "the index must be of i32")
        others = {_other_extents(tile, self.axis) for tile in (self.source, self.index)}
        require(len(others) == 1, "the other extents must agree")
        same_shape(self.index, self.result)
        same_element(self.source, self.result)


class Histogram(Op):
    """How often each index of the result occurs in the source. Other values are not counted."""

    source: TileOperand
    result: TileResult

    def check(self) -> None:
        for row in (self.source, self.result):
            require(element_name(row) == "i32" and len(shape_of(row)) == 1, "it takes and gives a row of i32")


class AddPtr(Op, name="tile.addptr", traits=[Trait.ELEMENTWISE]):
    """Moves a pointer by a signed count of elements."""

    pointer: Operand
    offset: Operand
    result: Result

    def check(self) -> None:
        is_same = is_pointer(self.pointer) and self.result.type == self.pointer.type
        require(is_same, "the result must have the pointer's type")
        require(element_name(self.offset) in ("i32", "i64"), "the offset must be of i32 or i64")
        same_shape(self.pointer, self.offset)


class PtrCast(Op, traits=[Trait.ELEMENTWISE]):
    """The same address as another pointer, or as an i64, or back."""

    source: Operand
    result: Result

    def check(self) -> None:
        names = {element_name(self.source), element_name(self.result)}
        require(names in ({"ptr"}, {"ptr", "i64"}), "it casts pointers and i64")
        same_shape(self.source, self.result)


class Hint(Op, traits=[Trait.ELEMENTWISE, Trait.COPIES_ELEMENTS]):
    """The operand, with the user's promise about it: one value for each axis, or one for a scalar."""

    source: Operand
    result: Result
    kind: Literal["multiple_of", "contiguous", "constant"]
    values: tuple[int, ...]

    def check(self) -> None:
        source, values = self.source, self.values
        is_index = is_integer(source) or is_pointer(source)
        require(is_index and source.type == self.result.type, "it takes integers or pointers")
        require(len(values) == max(len(shape_of(source)), 1) and min(values) > 0, "it needs a positive value per axis")


class Access(Op, abstract=True):
    """Touches global memory where the mask holds."""

    pointer: Operand
    mask: Operand

    def check(self) -> None:
        self.check_data(*list(self.operands)[2:], *self.results)

    def check_data(self, *data: ir.Value) -> None:
        require(is_pointer(self.pointer), "the address must be a pointer or a tile of pointers")
        require(element_name(self.mask) == "i1", "the mask must be of i1")
        pointee = pointee_of(self.pointer)
        require(all(element_of(value) == pointee for value in data), "the data must have the pointee's type")
        same_shape(self.pointer, self.mask, *data)


class ThreadAccess(Access, abstract=True):
    """Each thread moves its own elements: `vector` at once, `along` an axis where `contiguous` are consecutive.

    If the mask may end within a vector, that one is moved in runs of `peeled` elements. In a `staged` load or store,
    each warp holds a contiguous piece of a row, whose mask is a prefix, and moves it through shared memory.
    """

    _: KW_ONLY
    vector: int = 1
    along: int = 0
    contiguous: int = 1
    peeled: int = 0
    staged: bool = False


class Load(ThreadAccess, effect=Effect.READ):
    """Reads global memory where the mask holds, else gives `other`. `vector` elements `along` an axis move at once.

    Along each axis, runs of `constant` elements are the same, and are read once. A vector in which the mask ends is
    read in runs of `peeled`. A `staged` load or store moves [unaligned rows](architecture.md#layouts) as vectors.
    """

    other: Operand
    result: Result
    cache: Literal["", "ca", "cg", "cs", "cv"] = ""
    evict: Eviction = ""
    volatile: bool = False
    constant: tuple[int, ...] = ()

    def check(self) -> None:
        super().check()
        runs, rank = self.constant, len(shape_of(self.result))
        require(not runs or (len(runs) == rank and min(runs) > 0), "it needs a positive run per axis")


class Store(ThreadAccess, effect=Effect.WRITE):
    """Writes global memory where the mask holds. The kernel may `demand` TMA for it."""

    value: Operand
    cache: Literal["", "wb", "cg", "cs", "wt"] = ""
    evict: Eviction = ""
    demand: Literal["", "tma"] = ""


class AnyAtomic(ThreadAccess, abstract=True, effect=Effect.WRITE):
    _: KW_ONLY
    order: Literal["relaxed", "acquire", "release", "acq_rel"] = "acq_rel"
    scope: Literal["cta", "gpu", "sys"] = "gpu"


class Atomic(AnyAtomic):
    """Updates each element once, indivisibly, and gives what it held; zero where the mask is off.

    A `load` ignores `value` and writes nothing. What a `store` gives is not defined.
    """

    value: Operand
    result: Result
    kind: Literal[
        "add", "fadd", "max", "min", "umax", "umin", "fmax", "fmin", "and", "or", "xor", "xchg", "load", "store"
    ]

    def check(self) -> None:
        super().check()
        is_fitting = self.kind in ("xchg", "load", "store") or self.kind.startswith("f") != is_integer(self.value)
        require(is_fitting, f"{self.kind} does not take this element type")


class AtomicCas(AnyAtomic):
    """Stores `value` where memory has the bits of `expected`, and gives what it held."""

    expected: Operand
    value: Operand
    result: Result


class Product(Op, abstract=True):
    """`a @ b + accumulator`, at any stage."""

    a: TileOperand
    b: TileOperand
    accumulator: TileOperand
    result: TileResult
    _: KW_ONLY
    batches: int = 1
    k_range: tuple[int, ...] = ()

    @property
    def depths(self) -> range:
        """The part of k that it sums over."""
        return range(*self.k_range or [shape_of(self.a)[-1]])

    @property
    def parts(self) -> dict[str, Any]:
        """The attributes that say which parts of the operands meet, to give to another product."""
        return {"batches": self.batches, "k_range": self.k_range}

    def check(self) -> None:
        a, b, accumulator = self.a, self.b, self.accumulator
        shapes = [shape_of(value) for value in (a, b, accumulator)]
        require({len(shape) for shape in shapes} in ({2}, {3}), "operands must all have rank 2, or all rank 3")
        *batch, m, n = shapes[2]
        k = shapes[0][-1]
        stacks = [(*batch, self.batches * k, n), (*batch, k, self.batches * n)]
        require(shapes[0] == (*batch, m, k) and shapes[1] in stacks, "shapes must be m x k, k x n and m x n")
        is_stack = not batch and self.batches.bit_count() == 1 == m.bit_count() and m >= 16 * self.batches
        require(self.batches == 1 or is_stack, "batches, and their 16 rows or more, must be powers of two")
        is_part = len(self.k_range) == 2 and 0 <= self.k_range[0] < self.k_range[1] <= k and not self.k_range[0] % 32
        require(not self.k_range or is_part, "k_range must be a start that 32 divides, and an end up to k")
        are_fp8 = all(element_name(factor).startswith("f8") for factor in (a, b))
        require(are_fp8 or element_of(a) == element_of(b), "a and b differ")
        require(element_name(accumulator) in DOT_ACCUMULATORS.get(element_name(a), ()), "wrong accumulator type")
        require(accumulator.type == self.result.type, "the result must have the accumulator's type")


class Dot(Product):
    """`a @ b + accumulator`. Under tf32, f32 operands lose their low 13 bits.

    Under tf32x3 each is its tf32 part plus a remainder, and only the product of the two remainders is left out.
    With a `k_range`, it sums only from that start up to that end. With `batches`, A and the accumulator are that many
    matrices, one under another, and B is as many, one under or beside another.
    """

    precision: Literal["tf32", "tf32x3", "ieee"] = "tf32"

    def like(self, a: ir.Value, b: ir.Value, accumulator: ir.Value, **changes: Any) -> ir.Value:
        """Builds the same dot of other operands."""
        settings = {"precision": self.precision, **self.parts, **changes}
        return Dot(a, b, accumulator, accumulator.type, **settings).result


class Fold(Op, abstract=True):
    """Combines tiles along an axis, with a scalar function."""

    tiles: TileOperands
    outputs: Results
    axis: int
    combiner: Symbol

    def check(self) -> None:
        require(self.tiles and len(self.tiles) == len(self.outputs), "there must be one result for each tile")
        same_shape(*self.tiles)
        elements = [element_of(tile) for tile in self.tiles]
        require(elements == [element_of(result) for result in self.outputs], "element types must agree")
        module: Op = self
        while module.parent is not None:
            module = module.parent
        symbols, name = ir.SymbolTable(module), self.combiner
        require(name in symbols and symbols[name].operation.name == "func.func", f"there is no function @{name}")
        signature = ir.FunctionType.get(elements * 2, elements)
        require(symbols[name].attributes["function_type"].value == signature, f"the combiner must be {signature}")
        _other_extents(self.tiles[0], self.axis)


class Reduce(Fold):
    """Folds an axis away, in any order, with a scalar function of (left..., right...). Rows give scalars."""

    def check(self) -> None:
        super().check()
        left = _other_extents(self.tiles[0], self.axis)
        require(all(shape_of(result) == left for result in self.outputs), "results must lack the axis")


class Scan(Fold):
    """Inclusive prefixes along an axis. The combiner, of (earlier..., later...), need not commute."""

    reverse: bool = False

    def check(self) -> None:
        super().check()
        same_shape(*self.tiles, *self.outputs)


class Extern(Op, traits=[Trait.ELEMENTWISE]):
    """Calls a pure libdevice function on each element."""

    inputs: Operands
    result: Result
    symbol: str

    def check(self) -> None:
        require(self.symbol.startswith("__nv_") and self.symbol.isidentifier(), "the symbol must be one of libdevice's")
        same_shape(*self.inputs, self.result)


class InlinePtx(Op, traits=[Trait.ELEMENTWISE]):
    """Runs PTX on `pack` neighbours `along` an axis at a time; elements narrower than 32 bits share a register."""

    inputs: Operands
    outputs: Results
    text: str
    constraints: str
    pack: int = 1
    pure: bool = True
    along: int = -1

    def check(self) -> None:
        require(-1 <= self.along < max(len(shape_of(self.outputs[0])) if self.outputs else 0, 1), "it needs an axis")
        require(self.outputs and self.pack > 0, "it needs a result and a positive pack")
        same_shape(*self.inputs, *self.outputs)


class Barrier(Op, effect=Effect.ORDERED):
    """Waits for all the threads that run this code."""


class GridDependency(Op, effect=Effect.ORDERED):
    """Waits for the kernel before this one, or lets the next one start."""

    action: Literal["wait", "launch_dependents"]


class Print(Op, effect=Effect.ORDERED):
    """Prints each element on a line, after the program id and its index. `unsigned` lists such operands.

    The interpreter fills in a `template`, a Python format string, instead: with these values, after those of the
    `continued` prints just before.
    """

    values: Operands
    prefix: str
    hex: bool = False
    unsigned: tuple[int, ...] = ()
    template: str = ""
    continued: bool = False

    def check(self) -> None:
        same_shape(*filter(is_tile, self.values))


class Line(Op, effect=Effect.ORDERED):
    """For the debugger: a statement of `function` starts, in the inlined call with that number and depth."""

    function: str
    first_line: int
    call: int
    depth: int
    variables: str
    """The names that have values, with spaces between."""


class Watch(Op, effect=Effect.ORDERED):
    """For the debugger: what a variable holds at the next `line`. That is a value, or else a constant's `text`.

    `path` leads to a part of a tuple by its indices, or of a record by its fields, with dots between.
    """

    values: Operands
    path: str
    text: str = ""
    unsigned: bool = False


class Breakpoint(Op, effect=Effect.ORDERED):
    """Opens Python's debugger. Only the interpreter runs it."""


class Assert(Op, effect=Effect.ORDERED):
    """Ends the kernel with a message unless every element is true."""

    condition: Operand
    message: str

    def check(self) -> None:
        require(element_name(self.condition) == "i1", "the condition must be of i1")
