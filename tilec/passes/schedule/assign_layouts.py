"""Decides which thread holds which element of every tile.

    %x = tile.load %at, ... : tensor<1024xf32>  ->  %0 = tile.convert_layout %at
                                                    %x = tile.load %0, ... : tensor<1024xf32, #registers0>

A tile that is a function of scalars and of its own coordinates gets no layout, and is computed wherever it is used,
unless converting it is cheaper. The others fall into groups that elementwise ops and control flow tie together. Dots
anchor their groups; then the largest group left takes the layout in which its accesses cost least. Each choice
propagates through reductions and changes of shape, and where two choices meet, a conversion goes between them.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from math import gcd, prod
from typing import TypeAlias

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.formulas import formulas_in, is_formula
from tilec.analysis.nearness import nearest_axis
from tilec.analysis.room import spare_bytes
from tilec.analysis.shared_memory import exchange_cycles, slices_in_place
from tilec.errors import LayoutError
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op, Trait
from tilec.ir.gpu_ops import AnyMma, ConvertLayout, Copy, FromShared, Pin, Ring, Role, TmaStore, ToShared
from tilec.ir.hardware import blocks_per_program, threads_of, tiling_of
from tilec.ir.module import kernel_of, remark
from tilec.ir.ops import (
    Atomic,
    AtomicCas,
    Broadcast,
    Concat,
    Fold,
    Gather,
    InlinePtx,
    Load,
    Permute,
    Print,
    Reduce,
    Reshape,
    Scan,
    Slice,
    ThreadAccess,
)
from tilec.ir.rewrite import replace, set_type, sweep, wrap_uses
from tilec.ir.traverse import is_elementwise, owner_of, targets_of, values_in, walk
from tilec.ir.types import (
    bytes_of,
    element_of,
    has_layout,
    is_tile,
    layout_of,
    pointee_of,
    shape_of,
    shared_layout_of,
    size_of,
    tile_type,
    with_layout,
)
from tilec.ir.upstream import Control
from tilec.layout.registers import Mode, RegisterLayout, placed
from tilec.layout.shared import CHUNK_BYTES, MAX_SWIZZLE_BYTES
from tilec.passes.registry import Invariant, tile_pass
from tilec.passes.schedule.access_widths import AccessFacts, cost_of_run, describe_access, set_vector
from tilec.passes.schedule.conversions import Conversions, convert
from tilec.passes.schedule.packs import axis_of_packs, in_packs
from tilec.passes.schedule.spreading import spread_if_cheaper, traffic_by_group
from tilec.passes.schedule.staging import staged_if_cheaper, unstage_if_crowded
from tilec.passes.schedule.thread_order import neighbours_of, reordered_if_cheaper
from tilec.targets import SECTOR_BYTES
from tilec.targets.rates import ACCESS_SECTORS

Node: TypeAlias = ir.Value | Op
"""A tile, or an op standing for the layout in which it does its work."""
Rule: TypeAlias = Callable[[RegisterLayout], RegisterLayout | None]


def _without_layout(module: ir.Module) -> Op | None:
    """An op with a tile that lacks a layout, or whose layout has the wrong number of threads."""
    for op in walk(kernel_of(module)):
        tiles = [*filter(is_tile, (*op.operands, *op.results))][isinstance(op, ConvertLayout) :]
        if is_formula(op) and not any(map(has_layout, tiles)):
            continue
        if not all(has_layout(tile) and layout_of(tile).thread_count == threads_of(module, op) for tile in tiles):
            return op
    return None


@tile_pass(
    needs=["split-wide-tiles", "map-tensor-cores", "assign-rings", "make-persistent", "assign-roles"],
    ensures=Invariant("a layout for every tile that threads hold", _without_layout),
)
def assign_layouts(module: ir.Module) -> None:
    """Give each tile a register layout, and convert where two meet."""
    kernel = kernel_of(module)
    tiles = [value for value in values_in(kernel) if is_tile(value)]
    if tiles and not any(map(has_layout, tiles)):
        _Assignment(module, walk(kernel), tiles).run()
        for pin in walk(kernel, Pin):
            replace(pin, pin.operands)
        sweep(kernel)
        unstage_if_crowded(module)


def _try(rule: Rule, layout: RegisterLayout) -> RegisterLayout | None:
    try:
        return rule(layout)
    except LayoutError:
        return None


def _inverse(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class _Assignment:
    def __init__(self, module: ir.Module, ops: list[Op], tiles: list[ir.Value]) -> None:
        self._module = module
        self._free = formulas_in(kernel_of(module))
        self._tiles = [tile for tile in tiles if tile not in self._free]
        self._ops = [op for op in ops if self._handles_tiles(op)]
        self._parent: dict[Node, Node] = {}
        self._layouts: dict[Node, RegisterLayout] = {}
        self._edges: dict[Node, list[tuple[Node, Rule]]] = defaultdict(list)
        # `ptxas` serialises wgmmas around a branch that only some lanes take.
        self._facts, may_peel = cached(Contiguity, module), not any(isinstance(op, AnyMma) for op in ops)
        stages = may_peel and not walk(kernel_of(module), Ring, Role)
        self._accesses: dict[Op, AccessFacts] = {
            op: describe_access(op, self._facts, threads_of(module, op) * may_peel, stages and op.mask in self._free)
            for op in self._ops
            if isinstance(op, ThreadAccess)
        }
        if (staged := [access for access in self._accesses.values() if access.may_stage]) and spare_bytes(module) < 0:
            for access in staged:
                remark(module, access.op, "unaligned rows: not staged, as shared memory has no room to spare")
                self._accesses[access.op] = access._replace(may_stage=False)
        self._scans = [op for op in self._ops if isinstance(op, Scan)]
        self._reductions = [op for op in self._ops if isinstance(op, Reduce)]
        self._read = [(op.result, op.source) for op in self._ops if isinstance(op, FromShared)]
        self._written = [(op.source, op.result) for op in self._ops if isinstance(op, ToShared)]
        """The tiles that are read from buffers, and those that are written to them, each with its buffer."""
        self._broadcast_accesses: dict[Node, list[AccessFacts]] = defaultdict(list)
        """For each group, the accesses of the tiles that are broadcast into it, which will follow its layout."""
        self._reshaped: dict[Node, set[Node]] = defaultdict(set)
        """For each group, those that a reshape makes of it or makes it of. Threads keep their runs through that."""
        self._spread: set[Node] = set()
        """The groups whose lanes deal out elements that they would otherwise all hold."""

    def _handles_tiles(self, op: Op) -> bool:
        return any(map(is_tile, (*op.operands, *op.results))) and not any(r in self._free for r in op.results)

    def run(self) -> None:
        for op in self._ops:
            if isinstance(op, InlinePtx) and op.pack > 1:
                op.along = axis_of_packs(op, self._facts)
        for op in self._ops:
            self._tie(op)
        for op in self._ops:
            self._connect(op)
        self._traffic = traffic_by_group(self._ops, self._root)
        self._propagate(self._anchor())
        accesses = defaultdict(list)
        for access in self._accesses.values():
            for node in {self._root(item) for item in (access.op, *access.op.operands, *access.op.results)}:
                accesses[node].append(access)
        for op in self._ops:
            if isinstance(op, Broadcast):
                self._broadcast_accesses[self._root(op.result)] += accesses.get(self._root(op.source), [])
        for op in self._ops:
            if isinstance(op, Reshape) and min(shape_of(op.source)[-1], shape_of(op.result)[-1]) > 1:
                for one, other in itertools.permutations((self._root(op.source), self._root(op.result))):
                    self._reshaped[one].add(other)
        self._group_accesses = accesses
        in_memory = {*accesses, *(self._root(tile) for tile, _ in self._written)}
        for tile in sorted(self._tiles, key=lambda tile: (-size_of(tile), self._root(tile) not in in_memory)):
            if (root := self._root(tile)) not in self._layouts:
                self._layouts[root] = self._chosen(tile, accesses.get(root, []))
                self._propagate([root])
        for tile in self._tiles:
            set_type(tile, tile_type(shape_of(tile), element_of(tile), self._layouts[self._root(tile)]))
        self._rewrite()

    def _root(self, node: Node) -> Node:
        while (parent := self._parent.get(node)) is not None:
            self._parent[node] = self._parent.get(parent, parent)
            node = parent
        return node

    def _join(self, *nodes: Node) -> None:
        held = [node for node in nodes if not isinstance(node, ir.Value) or (is_tile(node) and node not in self._free)]
        for node in held[1:]:
            if (root := self._root(node)) != (first := self._root(held[0])):
                self._parent[root] = first

    def _tie(self, op: Op) -> None:
        if isinstance(op, Control) or op.has(Trait.TERMINATOR):
            for index, operand in enumerate(op.operands):
                if targets := targets_of(op, index):
                    self._join(operand, *targets)
        elif isinstance(op, ThreadAccess):
            self._join(op, op.pointer, op.mask)
        elif is_elementwise(op) or isinstance(op, Scan | Print):
            self._join(op, *op.operands, *op.results)
        elif isinstance(op, Reduce):
            self._join(op, *op.operands)
        elif isinstance(op, AnyMma | Gather):
            self._join(op.index if isinstance(op, Gather) else op.accumulator, op.result)

    def _edge(self, source: Node, target: Node, rule: Rule) -> None:
        if not any(
            isinstance(node, ir.Value) and (node in self._free or not is_tile(node)) for node in (source, target)
        ):
            self._edges[self._root(source)].append((self._root(target), rule))

    def _connect(self, op: Op) -> None:
        if isinstance(op, ThreadAccess):
            for data in (*list(op.operands)[2:], *op.results):
                self._edge(op, data, lambda layout: layout)
                self._edge(data, op, partial(self._for_accesses_like, op))
        elif isinstance(op, Pin):
            self._edge(op.result, op.source, lambda layout: layout)
        elif isinstance(op, Reduce):
            for result in op.results:
                self._edge(op, result, lambda layout: layout.reduced(op.axis))
        elif isinstance(op, Broadcast):
            self._edge(op.result, op.source, lambda layout: layout.collapsed(shape_of(op.source)))
        elif isinstance(op, Permute):
            self._edge(op.source, op.result, lambda layout: layout.permuted(op.order))
            self._edge(op.result, op.source, lambda layout: layout.permuted(_inverse(op.order)))
        elif isinstance(op, Slice):
            self._edge(op.source, op.result, lambda layout: _for_slice(op, layout).with_shape(shape_of(op.result)))
        elif isinstance(op, Reshape | Concat):
            change = RegisterLayout.reshaped if isinstance(op, Reshape) else RegisterLayout.with_shape
            for operand in op.operands:
                self._edge(operand, op.result, partial(change, shape=shape_of(op.result)))
                self._edge(op.result, operand, partial(change, shape=shape_of(operand)))

    def _anchor(self) -> list[Node]:
        wishes: list[tuple[int, Node, RegisterLayout]] = []
        for op in self._ops:
            if isinstance(op, Pin):
                wishes.append((-1, op.result, _pinned(op)))
            if isinstance(op, AnyMma):
                wishes.append((0, op.result, self._wanted(op, 2)))
            if isinstance(op, AnyMma | TmaStore) and is_tile(op.operands[0]):
                wishes.append((1, op.operands[0], self._wanted(op, 0)))
            if isinstance(op, Copy):
                wishes.append((2, op, self._for_copy(op)))
        for _, node, layout in sorted(wishes, key=lambda wish: wish[0]):
            self._layouts.setdefault(self._root(node), layout)
        return list(self._layouts)

    def _for_copy(self, copy: Copy) -> RegisterLayout:
        """A short vector is left to a few threads, since `cp.async` cannot move the slivers that all would get."""
        access, shape, threads = self._accesses[copy], shape_of(copy.pointer), threads_of(self._module, copy)
        if (
            shape[0] == 1
            and (run := access.vectors[1]) > 1
            and (runs := shape[1] // run).bit_count() == 1
            and threads % runs == 0
        ):
            return RegisterLayout(shape, [Mode(runs, 1, run), Mode(threads // runs)])
        return self._coalescing(copy.pointer, [access], MAX_SWIZZLE_BYTES)

    def _propagate(self, roots: list[Node]) -> None:
        queue = deque(roots)
        while queue:
            source = queue.popleft()
            for target, rule in self._edges[source]:
                if target not in self._layouts and (layout := _try(rule, self._layouts[source])):
                    self._layouts[target] = spread_if_cheaper(layout, self._traffic[target])
                    if self._layouts[target] != layout:
                        self._spread.add(target)
                    queue.append(target)

    def _chosen(self, tile: ir.Value, accesses: list[AccessFacts]) -> RegisterLayout:
        """For a group that nothing anchors."""
        root, shape, threads = self._root(tile), shape_of(tile), threads_of(self._module, _site(tile, accesses))
        read = [shared_layout_of(buffer) for held, buffer in self._read if self._root(held) == root]
        written = [shared_layout_of(buffer) for held, buffer in self._written if self._root(held) == root]
        if written and not accesses:
            axis, run = written[0].contiguous_axis, CHUNK_BYTES // written[0].element_bytes
            if read and read[0].contiguous_axis != axis:  # Lanes read side by side, and each writes a whole chunk.
                return RegisterLayout.in_strips(shape, threads, 1 - axis, 1, axis, run)
            return RegisterLayout.blocked(shape, threads, axis, run)
        layout = self._coalescing(tile, accesses)
        axis = layout.threads[0].axis
        scanned = self._scanned(tile)
        if (across := scanned - {axis}) and axis >= 0:  # A scan over one thread's elements needs no shuffles.
            return RegisterLayout.in_strips(shape, threads, axis, layout.run(axis), min(across), prod(shape))
        if scanned or any(each.may_stage for each in accesses) or blocks_per_program(self._module) > 1:
            return layout
        return reordered_if_cheaper(layout, neighbours_of(root, self._ops, self._root, self._traffic, accesses))

    def _scanned(self, tile: ir.Value) -> set[int]:
        """The axes along which the tile's group is scanned."""
        return {op.axis for op in self._scans if self._root(op) == self._root(tile)}

    def _coalescing(self, tile: ir.Value, accesses: list[AccessFacts], span_bytes: int | None = None) -> RegisterLayout:
        votes: Counter[int | None] = Counter(access.axis for access in accesses if access.axis is not None)
        votes = votes or Counter(nearest_axis(access.op.pointer, self._facts) for access in accesses)
        longest = max(reversed(range(len(shape_of(tile)))), key=lambda axis: shape_of(tile)[axis] > 1)
        axis = next((axis for axis, _ in votes.most_common() if axis is not None), longest)
        vectors = [access.vectors[axis] for access in accesses or self._broadcast_accesses[self._root(tile)]]
        run = max(vectors if accesses else [*vectors, CHUNK_BYTES // max(bytes_of(tile), 2)])
        shape, threads = shape_of(tile), threads_of(self._module, _site(tile, accesses))
        if along := [access for access in accesses if access.axis == axis]:
            others = self._reshaped_accesses(tile) if axis == len(shape) - 1 else []
            run = max([run, *(each.vectors[-1] for each in others)])
            runs = [run >> halvings for halvings in range(run.bit_length())]
            costs = {run: sum(cost_of_run(each, each.axis or 0, run) for each in (*along, *others)) for run in runs}
            run = min(costs, key=costs.__getitem__)
        span = span_bytes // bytes_of(pointee_of(accesses[0].op.pointer)) if span_bytes else None
        plain = RegisterLayout.blocked(shape, threads, axis, run, span)
        if any(access.may_stage for access in along) and self._scanned(tile) <= {axis}:
            return staged_if_cheaper(self._module, plain, costs[run], along, partial(self._reductions_in, tile))
        return plain

    def _reductions_in(self, tile: ir.Value, layout: RegisterLayout) -> list[tuple[Reduce, RegisterLayout]]:
        """Those that a layout of the tile would propagate to, each with the layout that it would get."""
        groups = [self._root(tile)]
        reached = {groups[0]: layout}
        settled = {*self._layouts, *map(self._root, self._accesses)}  # An access weighs its own layout.
        for source in groups:
            for target, rule in self._edges[source]:
                if target not in reached and target not in settled and (given := _try(rule, reached[source])):
                    reached[target] = given
                    groups.append(target)
        return [(op, reached[self._root(op)]) for op in self._reductions if self._root(op) in reached]

    def _reshaped_accesses(self, tile: ir.Value) -> list[AccessFacts]:
        """Those along the last axis, of the groups that reshapes join to the tile's."""
        family = [self._root(tile)]
        for group in family:
            family += self._reshaped[group].difference(family)
        found = (access for group in family[1:] for access in self._group_accesses.get(group, []))
        return [access for access in found if access.axis == len(access.vectors) - 1]

    def _for_accesses_like(self, op: Op, layout: RegisterLayout) -> RegisterLayout:
        """Accesses through the same tile of pointers share a layout, which must suit them all."""
        root = self._root(op)
        tied = [access for other, access in self._accesses.items() if self._root(other) == root]
        return next((wanted for access in tied if (wanted := self._for_access(access, layout)) != layout), layout)

    def _for_access(self, access: AccessFacts, layout: RegisterLayout) -> RegisterLayout:
        """The data's layout, unless it would waste so much of each sector that a conversion is cheaper."""
        pointer = access.op.pointer
        if blocks_per_program(self._module) > 1:
            return layout
        if isinstance(access.op, Atomic):  # After a reduction, a few lanes may hold it all, and would go one by one.
            spread = self._coalescing(pointer, [access], MAX_SWIZZLE_BYTES)
            if (len(layout.values) - len(spread.values)) * ACCESS_SECTORS > exchange_cycles(
                layout, spread, bytes_of(access.op.value)
            ):
                return spread
        if access.axis is None or size_of(pointer) < 4 * layout.thread_count:
            return layout
        covered = layout.run(access.axis)
        for digit in layout.digits:
            if digit.is_lane and (digit.mode.axis, digit.mode.stride) == (access.axis, covered):
                covered *= digit.mode.extent
        # The other half of a sector that is read waits in L1; one that is written costs a second request.
        enough = SECTOR_BYTES // 2 if isinstance(access.op, Load) else SECTOR_BYTES
        if covered >= min(enough // bytes_of(pointee_of(pointer)), access.contiguous):
            return layout
        return self._coalescing(pointer, [access], MAX_SWIZZLE_BYTES)

    def _own(self, op: Op, tile: ir.Value) -> RegisterLayout:
        """For an op that takes any layout."""
        if has_layout(tile):
            return layout_of(tile)
        axis = shared_layout_of(op.result).contiguous_axis if isinstance(op, ToShared) else -1
        return RegisterLayout.blocked(shape_of(tile), threads_of(self._module, op), axis, CHUNK_BYTES // bytes_of(tile))

    def _working(self, op: Op) -> RegisterLayout:
        if (root := self._root(op)) not in self._layouts:
            tile = next(filter(is_tile, op.operands))
            access = self._accesses.get(op)
            self._layouts[root] = self._coalescing(tile, [access]) if access else self._own(op, tile)
        return self._layouts[root]

    def _wanted(self, op: Op, index: int) -> RegisterLayout:
        """The layout in which an op takes an operand."""
        operand = op.operands[index]
        if targets := targets_of(op, index):
            return layout_of(targets[0])
        if isinstance(op, AnyMma | TmaStore):
            tiling = tiling_of(op, threads_of(self._module, op))
            return tiling.a(shape_of(operand)[1]) if isinstance(op, AnyMma) and index == 0 else tiling.accumulator
        if isinstance(op, InlinePtx):
            return in_packs(op, self._working(op))
        if isinstance(op, ThreadAccess | Fold | Print) or is_elementwise(op):
            return self._working(op)
        if isinstance(op, Pin):
            return _pinned(op)
        if isinstance(op, Broadcast):
            return layout_of(op.result).collapsed(shape_of(operand))
        if isinstance(op, Slice):
            return _for_slice(op, self._own(op, operand))
        if isinstance(op, Concat):
            return _for_concat(op).with_shape(shape_of(operand))
        return layout_of(op.result) if isinstance(op, Gather) and index == 1 else self._own(op, operand)

    def _given(self, op: Op, result: ir.Value) -> RegisterLayout:
        """The layout in which an op, whose operands are settled, gives a result."""
        assigned = layout_of(result)
        if isinstance(op, ThreadAccess | Pin):
            return layout_of(op.pointer if isinstance(op, ThreadAccess) else op.source)
        if isinstance(op, AnyMma):
            return layout_of(op.accumulator)
        if isinstance(op, InlinePtx):
            return in_packs(op, assigned)
        if isinstance(op, Reduce):
            return layout_of(op.tiles[0]).reduced(op.axis)
        if isinstance(op, Permute):
            return layout_of(op.source).permuted(op.order)
        if isinstance(op, Reshape):
            return _try(partial(RegisterLayout.reshaped, shape=shape_of(result)), layout_of(op.source)) or assigned
        if isinstance(op, Concat) or (isinstance(op, Slice) and slices_in_place(op, layout_of(op.source))):
            return layout_of(op.first if isinstance(op, Concat) else op.source).with_shape(shape_of(result))
        return assigned

    def _rewrite(self) -> None:
        conversions = Conversions(
            self._free, self._accesses, lambda tile: self._root(tile) in self._spread, self._for_access
        )
        for op in self._ops:
            for index, operand in enumerate(op.operands):
                if is_tile(operand):
                    op.set_operand(index, conversions.converted(operand, self._wanted(op, index), op))
            for result in filter(is_tile, op.results):
                if (given := self._given(op, result)) != layout_of(result):
                    assigned = result.type
                    set_type(result, with_layout(result, given))
                    with builder.after(op):
                        wrap_uses(result, partial(convert, assigned))
            if isinstance(op, ThreadAccess) and not isinstance(op, AtomicCas):
                set_vector(self._accesses[op])


def _pinned(pin: Pin) -> RegisterLayout:
    return RegisterLayout.parse(shape_of(pin.result), pin.layout)


def _site(tile: ir.Value, accesses: list[AccessFacts]) -> Op:
    return accesses[0].op if accesses else owner_of(tile)


def _for_slice(op: Slice, layout: RegisterLayout) -> RegisterLayout:
    """If one trade between threads would let each slice its own elements, as for `tl.split`, the layout after it."""
    traded = None if slices_in_place(op, layout) else _try(partial(RegisterLayout.halved_span, axis=op.axis), layout)
    return traded if traded and slices_in_place(op, traded) else layout


def _for_concat(op: Concat) -> RegisterLayout:
    """A layout whose threads repeat within both operands, so that joining them moves no data."""
    axis, layout = op.axis, layout_of(op.result)
    common = gcd(*(shape_of(operand)[axis] for operand in op.operands))
    if common % layout.span(axis) == 0:
        return layout
    return RegisterLayout.blocked(placed(layout.shape, axis, common), layout.thread_count)
