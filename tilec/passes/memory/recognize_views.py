"""Gives a tensor map to each fetch, store and atomic sum that accesses a rectangle of a strided array (a *view*).

    %a = tile.fetch %at, %mask, %zero, %false  ->  %a = tile.fetch %at, %mask, %zero, %true, %x, %y, ... {map = 0}
    tile.store %to, %inside, %c                    tile.tma_store %c, %x_1, %y_1, ... {map = 1}

The map does not describe the array, whose bounds may only be known inside the kernel. It describes one tile, plus a
dimension of stride 16 bytes whose coordinate, the *slide*, moves the tile anywhere. Where a mask leaves `r` of `n`
rows, the box starts at row `n - r` of the map, so that the rest falls outside and reads as zero, and the slide makes up
for that start. Columns work alike. So a map depends only on a pointer and a stride, and any upper bound is exact.

The slide may be negative, but the map cannot begin before its array: for what lies outside a map, the hardware touches
the map's first byte. So the slide has a high half, as a fourth dimension, which wraps around the 64-bit address space.

An index that wraps or is clamped is a view in the tiles where it does neither, and in all of them if what it would have
read is never stored.
"""

from collections.abc import Callable
from functools import partial, reduce

from mlir import ir

from tilec.analysis.affine import Bound, Bounds, Conditions, NotAffine, Reader, Sum
from tilec.analysis.contiguity import Contiguity
from tilec.analysis.corner import Corner
from tilec.analysis.demand import has_bound, is_dead_past
from tilec.analysis.host import on_host
from tilec.analysis.memory import Memory, is_float_sum, parameters_behind
from tilec.analysis.room import spare_bytes
from tilec.analysis.shared_memory import WARP_ROWS, box_columns
from tilec.analysis.strategy import streams_across_programs, wants_producer
from tilec.analysis.windows import room_to_be_apart
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import TMA_SUMS, AnyMma, Fetch, TmaStore
from tilec.ir.hardware import NOT_NEGATIVE, VIEWS, View, add_view, is_wgmma
from tilec.ir.module import kernel_of, options_of, record, remark
from tilec.ir.ops import Access, AddPtr, Atomic, Concat, PtrCast, Slice, Store
from tilec.ir.rewrite import erase, replace, sweep
from tilec.ir.traverse import ancestors, constant_of, is_elementwise, is_zero, owner_of, producer, sources_of, walk
from tilec.ir.types import bytes_of, element_name, is_pointer, named, pointee_of, shape_of, shared_layout_of
from tilec.ir.upstream import For, Loop
from tilec.launch_plan import Formula
from tilec.layout.registers import power_of_two_part
from tilec.layout.shared import CHUNK_BYTES
from tilec.passes.registry import tile_pass
from tilec.targets import TENSOR_MAP_BYTES, spare_parameter_bytes

_ROW_ELEMENTS = 2**16
"""A map's rows are longer than any tile's, so that L2 may fetch ahead along them."""
_SLIDE_BITS = 30
"""In each half of the slide. Two halves, counting in steps of 16 bytes, span 64 bits of address."""


@tile_pass(only_if=lambda gpu: gpu.has_tma)
def recognize_views(module: ir.Module) -> None:
    """Move strided tiles with TMA."""
    kernel, options = kernel_of(module), options_of(module)
    fetches = walk(kernel, Fetch)
    # Elsewhere a tensor map costs more, at launch and on first use, than it saves.
    has_loop = any(walk(loop, Fetch) for loop in walk(kernel, Loop)) or streams_across_programs(module)
    streams = has_loop and any(map(is_wgmma, walk(kernel)))
    if options.tma is False:
        return
    if not (options.tma or streams):
        for fetch in fetches:
            remark(module, fetch, "load: no TMA, as that pays only where a loop feeds wgmma")
        return
    facts, memory = cached(Contiguity, module), cached(Memory, module)
    writes = [op for op in walk(kernel, Store, Atomic) if isinstance(op, Store) or _is_plain_sum(memory, op)]
    products = {op: mma for op in writes if (mma := wgmma_behind(op.value))}
    found: list[tuple[Window, bool]] = []
    spare = spare_bytes(module)
    staging = sum({_staging_bytes(module, op, mma) for op, mma in products.items()})  # Stores of one size share it.
    for op in (*fetches, *products):
        mma = None if isinstance(op, Fetch) else products[op]
        try:
            if spare < (staging if mma else 0):
                raise NotAffine("shared memory has no room to spare")
            require_room_for_maps(module, len(found) + 1)
            if mma and _would_stall(module, op):
                raise NotAffine(
                    "every trip would wait for its staging buffer, and the plan has no producer to hide that"
                )
            window, others = Window(module, facts, op, mma, partial(_is_unused_past, op)), memory.clobberers(op, kernel)
            is_apart = bool(mma) and products.keys() >= set(others) and window.is_apart_from(others)
            if others and not is_apart and not all(map(is_float_sum, (op, *others))):
                raise NotAffine("another store or an atomic may touch the same memory")
            found.append((window, is_apart or (isinstance(op, Atomic) and op.order == "relaxed")))
        except NotAffine as reason:
            remark(module, op, f"{_name_of(op)}: no TMA, as {reason}")
    for window, is_apart in found:
        with builder.before(window.op):
            window.fetch() if isinstance(window.op, Fetch) else window.store(is_apart)
    sweep(kernel)


def require_room_for_maps(module: ir.Module, more: int) -> None:
    maps = len(attribute(module.operation, VIEWS, ())) + more + 1  # The first may need as much again, to align it.
    if maps * TENSOR_MAP_BYTES > spare_parameter_bytes(len(kernel_of(module).body.arguments)):
        raise NotAffine("the kernel's arguments leave no room for a tensor map")


def _staging_bytes(module: ir.Module, store: Store | Atomic, mma: AnyMma) -> int:
    return options_of(module).num_warps * WARP_ROWS * box_columns(store.value, mma.grid) * bytes_of(store.value)


def _name_of(op: Op) -> str:
    return "load" if isinstance(op, Fetch) else "store" if isinstance(op, Store) else "atomic"


def _is_plain_sum(memory: Memory, op: Atomic) -> bool:
    """Whether TMA could do it, which adds as a relaxed atomic does, within one GPU."""
    access = memory.access(op)
    is_relaxed = access is not None and not access.acquires and not access.releases and op.scope != "sys"
    return is_float_sum(op) and element_name(op.result) in TMA_SUMS and is_relaxed


def _would_stall(module: ir.Module, store: Op) -> bool:
    """Whether an innermost loop repeats it, under a plan with no producer. A launch that asks for TMA gets it."""
    options = options_of(module)
    if options.tma or options.planning == "given" or wants_producer(module, unplanned=True):
        return False
    innermost = (outer for outer in ancestors(store) if isinstance(outer, Loop) and not walk(outer, Loop))
    return any(not isinstance(loop, For) or constant_of(loop.stop) != 1 for loop in innermost)


def _is_unused_past(op: Op, bound: Bound) -> bool:
    return isinstance(op, Fetch) and is_dead_past(op.result, bound)


def wgmma_behind(tile: ir.Value) -> AnyMma | None:
    seen, work = set(), [tile]
    while work:
        if (value := work.pop()) not in seen:
            seen.add(value)
            if is_wgmma(op := owner_of(value)):
                return op if shape_of(value) == shape_of(tile) else None
            # An epilogue may take the product in pieces, and join them again.
            work += op.operands if is_elementwise(op) or isinstance(op, Slice | Concat) else sources_of(value)
    return None


def _formula(total: Sum) -> Formula:
    formula: Formula = 0
    for term, count in total.terms.items():
        product: Formula = count
        for factor in map(on_host, term.factors):
            if factor is None:
                raise NotAffine("its stride or its unaligned bound does not follow from the arguments alone")
            product = "mul", product, factor
        formula = "add", formula, product
    return formula


class Window:
    """One access, read as a view. Making one raises NotAffine if TMA cannot take it.

    `is_unused_past` says whether what a fetch gives past a bound is thrown away, so that zeros will do there.
    """

    def __init__(
        self,
        module: ir.Module,
        facts: Contiguity,
        op: Fetch | Store | Atomic,
        mma: AnyMma | None = None,
        is_unused_past: Callable[[Bound], bool] = lambda bound: False,
    ) -> None:
        self._module, self._facts, self.op, self._mma = module, facts, op, mma
        pointer, mask, data = op.pointer, op.mask, op.other if isinstance(op, Fetch) else op.value
        self._shape, self._width = shape_of(pointer), bytes_of(pointee_of(pointer))
        self._unit = CHUNK_BYTES // self._width
        reader = Reader()
        base, offset = reader.address(pointer)
        self._mask, self._guard = reader.mask(mask, Conditions()).by_axis(), reader.assumed.by_axis()
        self._guard.lower += self._mask.lower
        dense = [axis for axis in (1, 0) if offset.along(axis) == Sum.of(1)]
        if not dense or (mma is None and shared_layout_of(op.result).contiguous_axis not in dense):
            raise NotAffine(
                "its stride is not 1 along the axis that the tensor cores need" if dense else "neither stride is 1"
            )
        self._inner = dense[0] if mma else shared_layout_of(op.result).contiguous_axis
        start, self._stride = offset.along(None), offset.along(1 - self._inner)
        if self._shape[1 - self._inner] == 1:
            self._stride = Sum.of(self._unit)  # Any stride will do, but a tensor map refuses zero.
        if len(parameters := parameters_behind(base) or ()) != 1 or is_pointer(data):
            raise NotAffine("its pointer is not into one argument")
        self._parameter = min(parameters)
        self._origin = kernel_of(module).body.arguments[self._parameter]
        is_aligned = min(facts[base].divides_all, facts[self._origin].divides_all) >= CHUNK_BYTES
        if not is_aligned or self._unaligned(start).terms or self._unaligned(self._stride).terms:
            raise NotAffine("its rows do not all start on a multiple of 16 bytes")
        if mma is None and constant_of(mask) != 1 and not is_zero(data):
            raise NotAffine("TMA fills with zeros, and `other` is not zero")
        for bound in list(self._guard.bounds):
            if has_bound(mask, bound) or is_unused_past(bound):
                self._guard.bounds.remove(bound)
                self._mask.bounds += [bound] * (bound not in self._mask.bounds)
        self._view = self._describe()

    @property
    def is_guarded(self) -> bool:
        """Whether only some tiles are views."""
        return self._guard != Bounds()

    def _unaligned(self, total: Sum) -> Sum:
        def divisor(count: int, factors: tuple[ir.Value, ...]) -> int:
            return reduce(
                int.__mul__, (self._facts[factor].divides_all for factor in factors), power_of_two_part(count)
            )

        return Sum({term: count for term, count in total.terms.items() if divisor(count, term.factors) < self._unit})

    def _bounds(self, axis: int) -> list[Bound]:
        return [bound for bound in self._mask.bounds if bound.axis == axis]

    def _describe(self) -> View:
        ragged = [rest for bound in self._bounds(self._inner) if (rest := self._unaligned(bound.remaining)).terms]
        if ragged and (self._mma or len(self._bounds(self._inner)) > 1):
            raise NotAffine("its rows do not end on a multiple of 16 bytes")
        if self._mma and self.is_guarded:
            raise NotAffine("its indices wrap or have a lower bound")
        if self._mma and self._shape[1] // self._mma.grid[1] % self._unit:
            raise NotAffine("a warp's rows are not a multiple of 16 bytes long")
        row: Formula = ("add", _ROW_ELEMENTS, ("and", _formula(ragged[0]), self._unit - 1)) if ragged else _ROW_ELEMENTS
        extents: list[Formula] = [row, self._shape[1 - self._inner], 2**_SLIDE_BITS, 2**_SLIDE_BITS]
        strides: list[Formula] = [("mul", _formula(self._stride), self._width), CHUNK_BYTES, CHUNK_BYTES << _SLIDE_BITS]
        return View(self._parameter, self._inner, ("argument", self._parameter), extents, strides)

    def _first(self, corner: Corner, axis: int, extent: int, unit: int) -> ir.Value:
        """The box's start along an axis of the map, such that just the unmasked elements lie inside the map."""
        left = builder.constant(extent)
        for bound in self._bounds(axis):
            whole = builder.arith("andi", corner.count(bound.comparison, extent, otherwise=-unit), -unit)
            left = whole if constant_of(left) else builder.arith("minsi", left, whole)
        for condition in self._mask.uniform if axis != self._inner else ():
            left = builder.select(condition, left, 0)
        return builder.arith("subi", builder.constant(extent), left)

    def _coordinates(self, corner: Corner) -> list[ir.Value]:
        along = self._first(corner, self._inner, _ROW_ELEMENTS, self._unit)
        across = self._first(corner, 1 - self._inner, self._shape[1 - self._inner], 1)
        # This fits 32 bits, since the launch checks how much a tile spans.
        skipped = builder.arith("addi", along, builder.arith("muli", across, self._stride.emit()))
        slide, shift = self._slide(corner.of(self.op.pointer), skipped)
        low = builder.arith("shrsi", slide, shift)
        halves = (builder.resize(half, along.type) for half in (low, builder.arith("shrsi", low, _SLIDE_BITS)))
        return [along, across, *(builder.arith("andi", half, 2**_SLIDE_BITS - 1) for half in halves)]

    def _slide(self, first: ir.Value, skipped: ir.Value) -> tuple[ir.Value, int]:
        """The offset from the map to `skipped` elements before the tile, and a shift to units of 16 bytes."""
        base, offsets = first, list[ir.Value]()
        while step := producer(base, AddPtr):
            base, offsets = step.pointer, [step.offset, *offsets]
        if base == self._origin and not options_of(self._module).wide_offsets:
            # The tile starts inside the array, so the total fits 32 bits even if its parts do not.
            parts = (builder.resize(offset, skipped.type) for offset in offsets)
            total = reduce(partial(builder.arith, "addi"), parts, builder.constant(0))
            return builder.arith("subi", total, skipped), self._unit.bit_length() - 1
        here, origin = (PtrCast(pointer, named("i64")).result for pointer in (first, self._origin))
        back = builder.arith("muli", builder.resize(skipped, here.type), self._width)
        return builder.arith("subi", builder.arith("subi", here, origin), back), CHUNK_BYTES.bit_length() - 1

    def is_apart_from(self, others: list[Op]) -> bool:
        """Whether it meets neither these writes nor its own other trips. The launch may have to check the stride."""
        accesses = [op for op in (self.op, *others) if isinstance(op, Access)]
        if (room := room_to_be_apart(accesses, self._inner)) is None:
            return False
        if self._stride.number is not None:
            return self._stride.number >= room
        is_needed = others or any(isinstance(outer, Loop) for outer in ancestors(self.op))
        if may_check := bool(is_needed) and options_of(self._module).natural_arguments:
            record(self._module, NOT_NEGATIVE, ("sub", _formula(self._stride), room))
        return may_check

    def store(self, is_apart: bool = False) -> None:
        assert not isinstance(self.op, Fetch) and self._mma
        number = add_view(self._module, self._view)
        remark(self._module, self.op, f"{_name_of(self.op)}: TMA")
        TmaStore(self.op.value, self._coordinates(Corner()), number, self._mma.grid, 1, is_float_sum(self.op), is_apart)
        erase(self.op)

    def fetch(self) -> Fetch:
        op, number, corner = self.op, add_view(self._module, self._view), Corner()
        assert isinstance(op, Fetch)
        guard = self._guard
        tests = [*guard.uniform, *map(corner.holds, guard.lower)]
        tests += [corner.holds(bound.comparison, self._shape[bound.axis] - 1) for bound in guard.bounds]
        remark(
            self._module,
            op,
            "load: TMA" + (", except in tiles that wrap, clamp or cross a lower bound" if tests else ""),
        )
        is_view = reduce(lambda a, b: builder.arith("andi", a, b), tests, builder.constant(1, "i1"))
        fetch = Fetch(op.pointer, op.mask, op.other, is_view, self._coordinates(corner), op.result.type, number)
        replace(op, fetch.results)
        return fetch
