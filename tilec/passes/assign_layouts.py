"""Decides which thread holds which element of every tile.

A tile that is a function of scalars and of its own coordinates gets no layout: it is computed wherever it is wanted.
The others fall into groups that elementwise ops and control flow tie together. Dots anchor their groups; then the
largest group left takes the layout that coalesces its accesses. Each choice spreads through reductions and changes of
shape, and where two choices meet, a conversion goes between them.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from mlir import ir

from tilec.errors import LayoutError
from tilec.ir import builder
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import blocks_per_program, threads_of, tiling_of
from tilec.ir.module import kernel_of
from tilec.ir.rewrite import after_definition, replace, sweep, wrap_uses
from tilec.ir.traverse import is_elementwise, owner_of, producer, targets_of, values_in, walk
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
)
from tilec.layout.registers import RegisterLayout, placed, power_of_two_part
from tilec.layout.shared import CHUNK_BYTES, MAX_SWIZZLE_BYTES
from tilec.passes.analysis.contiguity import Contiguity
from tilec.passes.analysis.memory import ATOMICS
from tilec.passes.analysis.shared_memory import slices_in_place
from tilec.passes.registry import tile_pass

Node: TypeAlias = ir.Value | ir.Operation
"""A tile, or an op standing for the layout in which it does its work."""
Rule: TypeAlias = Callable[[RegisterLayout], RegisterLayout | None]

_ACCESSES = ("tile.load", "tile.store", "tile.copy", *ATOMICS)
_FROM_COORDINATES = ("tile.splat", "tile.arange", "tile.broadcast", "tile.reshape", "tile.permute", "tile.slice")
_SECTOR_BYTES = 32
_RELOADED_VALUES = 2
_RECOMPUTED_OPS = 4


class _Access(NamedTuple):
    op: ir.Operation
    axis: int | None
    vectors: list[int]
    """Along each axis."""
    contiguous: int
    constant: list[int]
    """Along each axis, how many elements of a load are sure to be the same."""


@tile_pass
def assign_layouts(module: ir.Module) -> None:
    """Give each tile a register layout, and convert where two meet."""
    kernel = kernel_of(module)
    tiles = [value for value in values_in(kernel) if is_tile(value)]
    if tiles and not any(map(has_layout, tiles)):
        _Assignment(module, walk(kernel), tiles).run()
        for pin in walk(kernel, "tile.pin"):
            replace(pin, pin.operands)
        sweep(kernel)


def _is_formula(op: ir.Operation) -> bool:
    return op.name in _FROM_COORDINATES or (is_elementwise(op) and op.name != "tile.inline_ptx")


def _try(rule: Rule, layout: RegisterLayout) -> RegisterLayout | None:
    try:
        return rule(layout)
    except LayoutError:
        return None


def _inverse(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class _Assignment:
    def __init__(self, module: ir.Module, ops: list[ir.Operation], tiles: list[ir.Value]) -> None:
        self._module = module
        self._free: set[ir.Value] = set()
        for tile in tiles:
            op = producer(tile)
            if op and _is_formula(op) and all(operand in self._free for operand in op.operands if is_tile(operand)):
                self._free.add(tile)
        self._tiles = [tile for tile in tiles if tile not in self._free]
        self._ops = [op for op in ops if self._handles_tiles(op)]
        self._parent: dict[Node, Node] = {}
        self._layouts: dict[Node, RegisterLayout] = {}
        self._edges: dict[Node, list[tuple[Node, Rule]]] = defaultdict(list)
        self._conversions: dict[tuple[ir.Value, RegisterLayout], ir.Value] = {}
        facts = Contiguity(module)
        self._accesses = {op: _describe(op, facts) for op in self._ops if op.name in _ACCESSES}
        self._scans = [op for op in self._ops if op.name == "tile.scan"]
        self._read = [(op.result, op.operands[0]) for op in self._ops if op.name == "tile.from_shared"]
        self._written = [(op.operands[0], op.result) for op in self._ops if op.name == "tile.to_shared"]
        """The tiles that are read from buffers, and those that are written to them, each with its buffer."""
        self._broadcast_accesses: dict[Node, list[_Access]] = defaultdict(list)
        """Those of the tiles that are broadcast into a group, which then follow its layout."""

    def _handles_tiles(self, op: ir.Operation) -> bool:
        return any(map(is_tile, (*op.operands, *op.results))) and not any(r in self._free for r in op.results)

    def run(self) -> None:
        for op in self._ops:
            self._tie(op)
        for op in self._ops:
            self._connect(op)
        self._spread(self._anchor())
        accesses = defaultdict(list)
        for access in self._accesses.values():
            for node in {self._root(item) for item in (access.op, *access.op.operands, *access.op.results)}:
                accesses[node].append(access)
        for op in self._ops:
            if op.name == "tile.broadcast":
                self._broadcast_accesses[self._root(op.result)] += accesses.get(self._root(op.operands[0]), [])
        in_memory = {*accesses, *(self._root(tile) for tile, _ in self._written)}
        for tile in sorted(self._tiles, key=lambda tile: (-size_of(tile), self._root(tile) not in in_memory)):
            if (root := self._root(tile)) not in self._layouts:
                self._layouts[root] = self._chosen(tile, accesses.get(root, []))
                self._spread([root])
        for tile in self._tiles:
            tile.set_type(tile_type(shape_of(tile), element_of(tile), self._layouts[self._root(tile)]))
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

    def _tie(self, op: ir.Operation) -> None:
        if op.name.startswith("scf."):
            for index, operand in enumerate(op.operands):
                if targets := targets_of(op, index):
                    self._join(operand, *targets)
        elif op.name in _ACCESSES:
            self._join(op, op.operands[0], op.operands[1])
        elif is_elementwise(op) or op.name in ("tile.scan", "tile.print"):
            self._join(op, *op.operands, *op.results)
        elif op.name == "tile.reduce":
            self._join(op, *op.operands)
        elif op.name in ("tile.mma", "tile.gather"):
            self._join(op.operands[len(op.operands) - 1], op.result)

    def _edge(self, source: Node, target: Node, rule: Rule) -> None:
        if not any(
            isinstance(node, ir.Value) and (node in self._free or not is_tile(node)) for node in (source, target)
        ):
            self._edges[self._root(source)].append((self._root(target), rule))

    def _connect(self, op: ir.Operation) -> None:
        name = op.name
        if name in _ACCESSES:
            for data in (*list(op.operands)[2:], *op.results):
                self._edge(op, data, lambda layout: layout)
                self._edge(data, op, partial(self._for_access, self._accesses[op]))
        elif name == "tile.pin":
            self._edge(op.result, op.operands[0], lambda layout: layout)
        elif name == "tile.reduce":
            for result in op.results:
                self._edge(op, result, lambda layout: layout.reduced(attribute(op, "axis")))
        elif name == "tile.broadcast":
            self._edge(op.result, op.operands[0], lambda layout: layout.collapsed(shape_of(op.operands[0])))
        elif name == "tile.permute":
            self._edge(op.operands[0], op.result, lambda layout: layout.permuted(attribute(op, "order")))
            self._edge(op.result, op.operands[0], lambda layout: layout.permuted(_inverse(attribute(op, "order"))))
        elif name in ("tile.reshape", "tile.slice", "tile.concat"):
            change = RegisterLayout.reshaped if name == "tile.reshape" else RegisterLayout.with_shape
            for operand in op.operands:
                self._edge(operand, op.result, partial(change, shape=shape_of(op.result)))
                if name != "tile.slice":
                    self._edge(op.result, operand, partial(change, shape=shape_of(operand)))

    def _anchor(self) -> list[Node]:
        wishes: list[tuple[int, Node, RegisterLayout]] = []
        for op in self._ops:
            if op.name == "tile.pin":
                wishes.append((-1, op.result, _pinned(op)))
            if op.name == "tile.mma":
                wishes.append((0, op.result, self._wanted(op, 2)))
            if op.name in ("tile.mma", "tile.tma_store") and is_tile(op.operands[0]):
                wishes.append((1, op.operands[0], self._wanted(op, 0)))
            if op.name == "tile.copy":
                wishes.append((2, op, self._coalescing(op.operands[0], [self._accesses[op]], MAX_SWIZZLE_BYTES)))
        for _, node, layout in sorted(wishes, key=lambda wish: wish[0]):
            self._layouts.setdefault(self._root(node), layout)
        return list(self._layouts)

    def _spread(self, roots: list[Node]) -> None:
        queue = deque(roots)
        while queue:
            source = queue.popleft()
            for target, rule in self._edges[source]:
                if target not in self._layouts and (layout := _try(rule, self._layouts[source])):
                    self._layouts[target] = layout
                    queue.append(target)

    def _chosen(self, tile: ir.Value, accesses: list[_Access]) -> RegisterLayout:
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
        scanned = {attribute(op, "axis") for op in self._scans if self._root(op) == root} - {axis}
        if scanned and axis >= 0:  # What a thread holds in a row needs no shuffles.
            return RegisterLayout.in_strips(shape, threads, axis, layout.run(axis), min(scanned), prod(shape))
        return layout

    def _coalescing(self, tile: ir.Value, accesses: list[_Access], span_bytes: int | None = None) -> RegisterLayout:
        votes = Counter(access.axis for access in accesses if access.axis is not None)
        longest = max(reversed(range(len(shape_of(tile)))), key=lambda axis: shape_of(tile)[axis] > 1)
        axis = votes.most_common(1)[0][0] if votes else longest
        vectors = [access.vectors[axis] for access in accesses or self._broadcast_accesses[self._root(tile)]]
        run = max(vectors if accesses else [*vectors, CHUNK_BYTES // max(bytes_of(tile), 2)])
        span = span_bytes // bytes_of(pointee_of(accesses[0].op.operands[0])) if span_bytes else None
        return RegisterLayout.blocked(shape_of(tile), threads_of(self._module, _site(tile, accesses)), axis, run, span)

    def _for_access(self, access: _Access, layout: RegisterLayout) -> RegisterLayout:
        """The data's layout, unless it would waste so much of each sector that a conversion is cheaper."""
        pointer = access.op.operands[0]
        if access.axis is None or size_of(pointer) < 4 * layout.thread_count or blocks_per_program(self._module) > 1:
            return layout
        covered = layout.run(access.axis)
        for digit in layout.digits:
            if digit.is_lane and (digit.mode.axis, digit.mode.stride) == (access.axis, covered):
                covered *= digit.mode.extent
        # The other half of a sector that is read waits in L1; one that is written costs a second request.
        enough = _SECTOR_BYTES // 2 if access.op.name == "tile.load" else _SECTOR_BYTES
        if covered >= min(enough // bytes_of(pointee_of(pointer)), access.contiguous):
            return layout
        return self._coalescing(pointer, [access], MAX_SWIZZLE_BYTES)

    def _own(self, op: ir.Operation, tile: ir.Value) -> RegisterLayout:
        """For an op that takes any layout."""
        if has_layout(tile):
            return layout_of(tile)
        axis = shared_layout_of(op.result).contiguous_axis if op.name == "tile.to_shared" else -1
        return RegisterLayout.blocked(shape_of(tile), threads_of(self._module, op), axis, CHUNK_BYTES // bytes_of(tile))

    def _working(self, op: ir.Operation) -> RegisterLayout:
        if (root := self._root(op)) not in self._layouts:
            tile = next(filter(is_tile, op.operands))
            access = self._accesses.get(op)
            self._layouts[root] = self._coalescing(tile, [access]) if access else self._own(op, tile)
        return self._layouts[root]

    def _wanted(self, op: ir.Operation, index: int) -> RegisterLayout:
        """The layout in which an op takes an operand."""
        name, operand = op.name, op.operands[index]
        if name.startswith("scf."):
            return layout_of(targets_of(op, index)[0])
        if name in ("tile.mma", "tile.tma_store"):
            tiling = tiling_of(op, threads_of(self._module, op))
            return tiling.a(shape_of(operand)[1]) if (name, index) == ("tile.mma", 0) else tiling.accumulator
        if name in (*_ACCESSES, "tile.reduce", "tile.scan", "tile.print") or is_elementwise(op):
            return self._working(op)
        if name == "tile.pin":
            return _pinned(op)
        if name == "tile.broadcast":
            return layout_of(op.result).collapsed(shape_of(operand))
        if name == "tile.concat":
            return _for_concat(op).with_shape(shape_of(operand))
        return layout_of(op.result) if (name, index) == ("tile.gather", 1) else self._own(op, operand)

    def _given(self, op: ir.Operation, result: ir.Value) -> RegisterLayout:
        """The layout in which an op, whose operands are settled, gives a result."""
        name, assigned = op.name, layout_of(result)
        if name in (*_ACCESSES, "tile.pin"):
            return layout_of(op.operands[0])
        if name == "tile.mma":
            return layout_of(op.operands[2])
        if name == "tile.reduce":
            return layout_of(op.operands[0]).reduced(attribute(op, "axis"))
        if name == "tile.permute":
            return layout_of(op.operands[0]).permuted(attribute(op, "order"))
        if name == "tile.reshape":
            return _try(partial(RegisterLayout.reshaped, shape=shape_of(result)), layout_of(op.operands[0])) or assigned
        if name == "tile.concat" or (name == "tile.slice" and slices_in_place(op)):
            return layout_of(op.operands[0]).with_shape(shape_of(result))
        return assigned

    def _converted(self, tile: ir.Value, layout: RegisterLayout, user: ir.Operation) -> ir.Value:
        type_ = tile_type(shape_of(tile), element_of(tile), layout)
        if tile.type == type_:
            return tile
        if (earlier := producer(tile, "tile.convert_layout")) and earlier.operands[0].type == type_:
            return earlier.operands[0]
        if tile in self._free:
            with builder.before(user):
                return builder.value("tile.convert_layout", [tile], type_)
        if (tile, layout) not in self._conversions:
            with after_definition(tile), user.location:
                is_cheap = size_of(tile) <= _RELOADED_VALUES * layout.thread_count
                again = self._recomputed(tile, layout, _RECOMPUTED_OPS) if is_cheap else None
                self._conversions[tile, layout] = again or _convert(type_, tile)
        return self._conversions[tile, layout]

    def _recomputed(self, tile: ir.Value, layout: RegisterLayout, depth: int) -> ir.Value | None:
        """A small tile that is loaded, and lightly worked on, comes quicker from L1 again than through a barrier."""
        type_, op = tile_type(shape_of(tile), element_of(tile), layout), producer(tile)
        if tile in self._free:
            return _convert(type_, tile)
        if op is None or depth == 0:
            return None
        if op.name == "tile.convert_layout":
            return self._recomputed(op.operands[0], layout, depth)
        if op.name == "tile.reshape":
            inner = _try(partial(RegisterLayout.reshaped, shape=shape_of(op.operands[0])), layout)
        elif op.name == "tile.load" and not attribute(op, "volatile"):
            inner = layout if self._for_access(self._accesses[op], layout) == layout else None
        else:
            inner = layout if _is_formula(op) and is_elementwise(op) else None
        # Beside the original, where memory holds the same.
        with builder.before(op):
            operands = [inner and self._recomputed(operand, inner, depth - 1) for operand in op.operands]
            if any(operand is None for operand in operands):
                return None
            copy = builder.create(op.name, operands, [type_], **dict(op.attributes.items()))
        if op.name == "tile.load":
            self._accesses[copy] = self._accesses[op]._replace(op=copy)
            _set_vector(self._accesses[copy])
        return copy.result

    def _rewrite(self) -> None:
        for op in self._ops:
            for index, operand in enumerate(op.operands):
                if is_tile(operand):
                    op.operands[index] = self._converted(operand, self._wanted(op, index), op)
            for result in filter(is_tile, op.results):
                if (given := self._given(op, result)) != layout_of(result):
                    assigned = result.type
                    result.set_type(tile_type(shape_of(result), element_of(result), given))
                    with builder.after(op):
                        wrap_uses(result, partial(_convert, assigned))
            if op.name in _ACCESSES and op.name != "tile.atomic_cas":
                _set_vector(self._accesses[op])


def _pinned(pin: ir.Operation) -> RegisterLayout:
    return RegisterLayout.parse(shape_of(pin.result), attribute(pin, "layout"))


def _convert(type_: ir.Type, tile: ir.Value) -> ir.Value:
    return builder.value("tile.convert_layout", [tile], type_)


def _site(tile: ir.Value, accesses: list[_Access]) -> ir.Operation:
    return accesses[0].op if accesses else owner_of(tile)


def _describe(op: ir.Operation, facts: Contiguity) -> _Access:
    pointer, mask = op.operands[0], op.operands[1]
    axis, axes = facts.memory_axis(pointer), range(len(shape_of(pointer)))
    vectors = [facts.vector(pointer, mask, along) for along in axes]
    if op.name == "tile.copy":
        inner = shared_layout_of(op.operands[3]).contiguous_axis
        vectors = [vector if along == inner else 1 for along, vector in enumerate(vectors)]
    contiguous = 1 if axis is None else facts[pointer].axes[axis].contiguous
    constant = [1] * len(axes)
    if op.name == "tile.load" and not attribute(op, "volatile") and producer(op.operands[2], "tile.splat"):
        constant = [min(facts[tile].axes[along].constant for tile in (pointer, mask)) for along in axes]
    return _Access(op, axis, vectors, contiguous, constant)


def _set_vector(access: _Access) -> None:
    layout = layout_of(access.op.operands[0])
    vectors = [min(vector, power_of_two_part(layout.run(axis))) for axis, vector in enumerate(access.vectors)]
    constant = tuple(min(run, power_of_two_part(layout.run(axis))) for axis, run in enumerate(access.constant))
    if max(constant) > 1:
        set_attribute(access.op, "constant", constant)
    elif "constant" in access.op.attributes:  # A load that is repeated in another layout has the original's.
        del access.op.attributes["constant"]
    if access.axis is not None:
        set_attribute(access.op, "along", access.axis)
        set_attribute(access.op, "vector", vectors[access.axis])
        set_attribute(access.op, "contiguous", access.contiguous)


def _for_concat(op: ir.Operation) -> RegisterLayout:
    """Threads whose pattern divides both parts, so that joining them moves nothing."""
    axis, layout = attribute(op, "axis"), layout_of(op.result)
    common = gcd(*(shape_of(operand)[axis] for operand in op.operands))
    if common % layout.span(axis) == 0:
        return layout
    return RegisterLayout.blocked(placed(layout.shape, axis, common), layout.thread_count)
