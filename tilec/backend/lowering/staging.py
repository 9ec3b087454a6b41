"""Moves rows that may start at any address as aligned vectors, which a warp hands out through shared memory.

A warp holds a contiguous *piece* of a row, and the mask leaves some of its first elements. The head, up to the first
aligned address, and the tail after the last whole vector are peeled off: one lane moves each of their elements. In
shared memory the piece has the alignment that it has in global memory. No thread's elements depend on that alignment,
so neither does the order of a sum.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from mlir import ir

from tilec.analysis.shared_memory import staging_bytes
from tilec.backend.lowering.context import FULL_MASK, Context
from tilec.backend.lowering.emitter import Condition, Index
from tilec.backend.lowering.formulas import element_at
from tilec.backend.lowering.memory import read_words, write_words
from tilec.backend.lowering.packing import register_type, vector_of
from tilec.ir.cache import cached
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import ConvertLayout
from tilec.ir.module import options_of, remark
from tilec.ir.ops import Load, Store
from tilec.ir.rewrite import inputs_of
from tilec.ir.traverse import is_elementwise, is_pure, producer
from tilec.ir.types import bytes_of, has_layout, layout_of, pointee_of
from tilec.layout.registers import Point, moved, placed
from tilec.layout.shared import CHUNK_BYTES
from tilec.targets import WARP_SIZE

_SUM_OF_LANES = f"redux.sync.add.s32 $0, $1, {FULL_MASK};"
_HOW = f"{CHUNK_BYTES} bytes at a time through shared memory, but for the ends of its unaligned rows"


class _Piece:
    """What one warp holds of one row."""

    def __init__(self, lower: Context, op: Load | Store, first: Point) -> None:
        emit, offsets = lower.emit, layout_of(op.pointer).offsets_along(op.along)
        self._lower, self._width = lower, bytes_of(pointee_of(op.pointer))
        self.points, vector = [moved(first, op.along, offset) for offset in offsets], CHUNK_BYTES // self._width
        self.length = len(self.points) * WARP_SIZE
        self.count = _count(lower, op, first, self.length)
        """How many elements the mask leaves."""
        if isinstance(op, Store) and (owns := lower.owns(op.pointer)) is not True:
            self.count = emit.select(emit.value(owns, emit.i1), self.count, 0)
        self._start = emit.offset(lower[op.pointer][first], emit.mul(lower.lane, -self._width))
        shift = emit.rem(emit.pure("llvm.ptrtoint", [self._start], emit.i32), CHUNK_BYTES)
        warp = emit.rem(lower.team.warp, options_of(lower.module).num_warps)
        self._staging = emit.add(lower.allocation(op), emit.mul(warp, cached(staging_bytes, lower.module)), shift)
        head = emit.div(emit.rem(emit.arith("subi", CHUNK_BYTES, shift), CHUNK_BYTES), self._width)
        head = emit.arith("minsi", head, self.count)
        tail = emit.arith("subi", self.count, emit.rem(emit.arith("subi", self.count, head), vector))
        in_body, is_head = emit.add(head, emit.mul(lower.lane, vector)), emit.compare("slt", lower.lane, vector)
        at_end = emit.select(is_head, lower.lane, emit.add(tail, lower.lane, -vector))
        self.moves: list[tuple[Index, int, int, Condition]] = [
            *(
                (in_body, at, vector, emit.compare("slt", emit.add(in_body, at), tail))
                for at in range(0, self.length, WARP_SIZE * vector)
            ),
            (at_end, 0, 1, emit.compare("slt", at_end, emit.select(is_head, head, self.count))),
        ]
        """This lane's part: an index and a constant that is added to it, how many elements, and whether it has them."""

    def in_global(self, index: Index, displacement: int) -> ir.Value:
        emit = self._lower.emit
        return emit.offset(emit.offset(self._start, emit.mul(index, self._width)), displacement * self._width)

    def in_shared(self, index: Index, displacement: int) -> ir.Value:
        emit = self._lower.emit
        return self._lower.shared(emit.add(self._staging, emit.mul(index, self._width)), displacement * self._width)

    def held(self) -> Iterator[tuple[Point, int]]:
        """This lane's elements, each with its index in the piece, less the lane's own."""
        return zip(self.points, range(0, self.length, WARP_SIZE), strict=True)

    def put(self, index: Index, displacement: int, words: Sequence[ir.Value]) -> None:
        size = self._width if len(words) == 1 else CHUNK_BYTES
        self._lower.emit.store(self.in_shared(index, displacement), self._lower.pack.vector(words), size)

    def get(self, index: Index, displacement: int, types: Sequence[ir.Type]) -> list[ir.Value]:
        lower, size = self._lower, self._width if len(types) == 1 else CHUNK_BYTES
        pointer = self.in_shared(index, displacement)
        return lower.pack.elements(lower.emit.load(pointer, vector_of(types[0], len(types)), size))


def _count(lower: Context, op: Load | Store, first: Point, length: int) -> Index:
    """Finds where the mask ends. Each step tests one element in each lane, and narrows the search to a 32nd."""
    emit, axis, conversion = lower.emit, op.along, producer(op.mask, ConvertLayout)
    if lower.contiguity[op.mask].axes[axis].constant >= length:
        mask = lower[op.mask][first]
        return length if emit.number(mask) == 1 else emit.select(mask, length, 0)
    assert conversion and not has_layout(conversion.source), "a staged access needs a mask that is a formula"
    origin = tuple(map(emit.add, lower.warp_origin(layout_of(op.mask)), first))

    def search() -> Index:
        count: Index = 0
        for step in reversed([WARP_SIZE**level for level in range(length.bit_length()) if WARP_SIZE**level < length]):
            last = emit.arith("minsi", emit.add(count, emit.mul(lower.lane, step), step - 1), length - 1)
            holds = element_at(lower, lower[conversion.source], placed(origin, axis, emit.add(origin[axis], last)))
            vote = emit.select(holds, step, 0)
            count = emit.add(count, *emit.ptx(_SUM_OF_LANES, ["=r", "r"], [vote], [emit.i32]))
        return emit.arith("minsi", count, length)

    found: Index = emit.remember((conversion.source, *origin, length), search)
    return found


def _pieces(lower: Context, op: Load | Store) -> list[_Piece]:
    return [_Piece(lower, op, point) for point in layout_of(op.pointer).values if point[op.along] == 0]


def _start_load(lower: Context, op: Load) -> Callable[[], None]:
    """Gives what defines its result, which waits for memory."""
    remark(lower.module, op, f"load: into registers, {_HOW}")
    emit, pack, element = lower.emit, lower.pack, register_type(op.other)

    def read(piece: _Piece, index: Index, displacement: int, count: int, guard: Condition) -> list[ir.Value]:
        fill = [emit.nullary("llvm.mlir.poison", type_) for type_ in pack.word_types(element, count)]
        return read_words(lower, op, guard, piece.in_global(index, displacement), fill)

    loaded = {piece: [read(piece, *move) for move in piece.moves] for piece in _pieces(lower, op)}

    def finish() -> None:
        values: dict[Point, ir.Value] = {}
        for piece, moved_words in loaded.items():
            with emit.when(emit.compare("slt", piece.count, piece.length)):
                for point, at in piece.held():
                    piece.put(lower.lane, at, pack.words([lower[op.other][point]]))
                lower.sync_warp()
            for (index, displacement, _, guard), words in zip(piece.moves, moved_words, strict=True):
                with emit.when(guard):
                    piece.put(index, displacement, words)
            lower.sync_warp()
            for point, at in piece.held():
                (values[point],) = pack.unpack(piece.get(lower.lane, at, pack.word_types(element, 1)), element)
            lower.sync_warp()
        lower.define_by(op.result, values.__getitem__)

    return finish


def _store(lower: Context, op: Store) -> None:
    remark(lower.module, op, f"store: {_HOW}")
    for piece in _pieces(lower, op):
        for point, at in piece.held():
            piece.put(lower.lane, at, lower.pack.words([lower[op.value][point]]))
        lower.sync_warp()
        for index, displacement, count, guard in piece.moves:
            with lower.emit.when(guard):
                words = piece.get(index, displacement, lower.pack.word_types(register_type(op.value), count))
                write_words(lower, op, True, piece.in_global(index, displacement), words)
        lower.sync_warp()


def lower_in_turn(lower: Context, ops: list[Op], lower_op: Callable[[Op], None]) -> None:
    """Lowers a block's ops. A staged load's second half waits for its result to be needed, so that loads overlap."""
    postponed: list[tuple[Op, Callable[[], None]]] = []
    awaited: set[ir.Value] = set()

    def catch_up() -> None:
        for op, step in postponed:
            with op.location:
                step()
        postponed.clear()
        awaited.clear()

    for op in ops:
        depends = bool(awaited) and not awaited.isdisjoint(inputs_of(op))
        if depends and is_pure(op) and is_elementwise(op):
            postponed.append((op, partial(lower_op, op)))
            awaited.update(op.results)
            continue
        if depends:
            catch_up()
        with op.location:
            if isinstance(op, Load) and op.staged:
                postponed.append((op, _start_load(lower, op)))
                awaited.add(op.result)
            elif isinstance(op, Store) and op.staged:
                _store(lower, op)
            else:
                lower_op(op)
    catch_up()
