"""The ops that passes introduce as they map a kernel onto the GPU.

A *ring* is a queue of slots in shared memory. Fillers acquire a slot, copy into its buffers and publish it; readers
wait for the oldest slot that they have not seen, and release the oldest that they hold. The ring keeps its own place,
so it runs on across loops.
"""

from typing import TypeAlias

from mlir import ir

from tilec.ir.declare import Attribute, Effect, attribute, declare, one_of, require
from tilec.ir.ops import ALONG, CONTIGUOUS, VECTOR, check_access, check_product, same_element, same_shape
from tilec.ir.types import element_name, element_of, is_buffer, is_tile, pointee_of, shape_of, shared_layout_of
from tilec.layout.tiling import FMA, MMA_SYNC, WGMMA

Op: TypeAlias = ir.Operation
Value: TypeAlias = ir.Value

_MAP = Attribute(int)
_GRID = Attribute(tuple)


def _check_coordinates(coordinates: list[Value]) -> None:
    require(all(str(value.type) == "i32" for value in coordinates), "coordinates must be of i32")


def _check_same_tile(first: Value, second: Value) -> None:
    same_shape(first, second)
    same_element(first, second)


@declare("", "id: i32")
def block_id(op: Op, result: Value) -> None:
    """In a persistent kernel, this block's index."""


@declare("", "count: i32")
def num_blocks(op: Op, result: Value) -> None:
    """In a persistent kernel, how many blocks share the programs."""


@declare("source: tile", "result: tile")
def convert_layout(op: Op, source: Value, result: Value) -> None:
    """The same tile in another layout. A source without a layout is computed in place, from its coordinates."""
    _check_same_tile(source, result)


@declare("source: tile", "result: tile", layout=Attribute(str))
def pin(op: Op, source: Value, result: Value) -> None:
    """The same tile, which `assign-layouts` must give this layout."""
    _check_same_tile(source, result)


@declare("", "answer: i1")
def is_producer(op: Op, answer: Value) -> None:
    """Whether producer warps run this code. `assign-roles` makes a copy of the kernel for each answer."""


@declare("", "", Effect.ORDERED, blocks=Attribute(int))
def cluster(op: Op) -> None:
    """Asks `split-wide-tiles` to spread each program over this many blocks."""


@declare("source: tile", "buffer: buffer")
def to_shared(op: Op, source: Value, buffer: Value) -> None:
    """A new buffer that holds the tile."""
    _check_same_tile(source, buffer)


@declare("buffer: buffer", "result: tile", Effect.READ)
def from_shared(op: Op, buffer: Value, result: Value) -> None:
    """What a buffer holds."""
    _check_same_tile(buffer, result)


@declare("source: buffer", "result: buffer")
def transposed(op: Op, source: Value, result: Value) -> None:
    """The same bytes, seen as the transposed tile."""
    require(shared_layout_of(source).transposed() == shared_layout_of(result), "the layouts must be transposes")


@declare(
    "pointer: tile, mask: tile, other: tile, is_view: i1, *coordinates: i32", "buffer: buffer", Effect.READ,
    map=Attribute(int, -1),
)  # fmt: skip
def fetch(op: Op, pointer: Value, mask: Value, other: Value, is_view: Value, at: list[Value], buffer: Value) -> None:
    """A load into a new buffer. Where `is_view` holds, the tensor map gives the same tile at these coordinates."""
    check_access(pointer, mask, other, buffer)
    _check_coordinates(at)


@declare(
    "a: any, b: buffer, accumulator: tile", "result: tile", Effect.READ, unit=one_of(WGMMA, MMA_SYNC, FMA), grid=_GRID
)
def mma(op: Op, a: Value, b: Value, accumulator: Value, result: Value) -> None:
    """A dot on a `grid` of units. A is a buffer or a tile. A wgmma's result is in flight until a `tile.mma_wait`."""
    check_product(a, b, accumulator)
    require(accumulator.type == result.type, "the result must have the accumulator's type")
    require(len(attribute(op, "grid")) == 2 and min(attribute(op, "grid")) > 0, "the grid must be two positive counts")


@declare("*values: any", "*results: tile", Effect.ORDERED, pending=Attribute(int))
def mma_wait(op: Op, values: list[Value], results: list[Value]) -> None:
    """Waits for all but the latest `pending` wgmmas. Their accumulators pass through; their buffers live until here."""
    require(all(is_tile(value) or is_buffer(value) for value in values), "it takes tiles and buffers")
    require([v.type for v in values if is_tile(v)] == [r.type for r in results], "each tile must have its result")


@declare(
    "", "ring: ring", Effect.ORDERED,
    slots=Attribute(int), slot_bytes=Attribute(int), signal=one_of("groups", "mbarriers", default="groups"),
    explicit=Attribute(bool, False),
)  # fmt: skip
def ring(op: Op, result: Value) -> None:
    """A ring, whose readers learn of a full slot through `cp.async` groups or through mbarriers.

    An `explicit` one is the kernel's own: no pass resizes it or moves its filling.
    """
    require(attribute(op, "slots") > 0 and attribute(op, "slot_bytes") > 0, "it needs a positive size")


@declare("ring: ring", "slot: i32", Effect.ORDERED)
def ring_acquire(op: Op, ring: Value, slot: Value) -> None:
    """Waits until the next slot is free."""


@declare("ring: ring, slot: i32", "buffer: buffer", offset=Attribute(int))
def ring_buffer(op: Op, ring: Value, slot: Value, buffer: Value) -> None:
    """The buffer at an offset in a slot."""


@declare("ring: ring", "", Effect.ORDERED, empty=Attribute(bool, False))
def ring_publish(op: Op, ring: Value) -> None:
    """The acquired slot is full once its copies land. An `empty` one has no slot, and only counts as a group."""


@declare("ring: ring", "slot: i32", Effect.ORDERED, pending=Attribute(int, 0))
def ring_wait(op: Op, ring: Value, slot: Value) -> None:
    """Waits until the next slot is full. With groups, at least `pending` were published after it."""


@declare("ring: ring", "", Effect.ORDERED)
def ring_release(op: Op, ring: Value) -> None:
    """Gives back the oldest slot that the readers hold."""


@declare(
    "pointer: tile, mask: tile, other: tile, buffer: buffer",
    "",
    Effect.ORDERED,
    vector=VECTOR,
    along=ALONG,
    contiguous=CONTIGUOUS,
    demand=one_of("", "tma", "multicast", default=""),
)
def copy(op: Op, pointer: Value, mask: Value, other: Value, buffer: Value) -> None:
    """Loads into an acquired buffer: with `cp.async` where `other` is zero and 4 bytes or more move at once."""
    check_access(pointer, mask, other, buffer)


@declare("pointer: any, mask: i1, buffer: buffer", "", Effect.ORDERED)
def copy_scalar(op: Op, pointer: Value, mask: Value, buffer: Value) -> None:
    """One thread loads an element, or zero where the mask fails, into an acquired buffer with `cp.async`."""
    check_access(pointer, mask)
    require(shape_of(buffer) == (1, 1) and element_of(buffer) == pointee_of(pointer), "it needs room for one element")


@declare("buffer: buffer, is_shared: i1, *coordinates: i32", "", Effect.ORDERED, map=_MAP)
def tma_load(op: Op, buffer: Value, is_shared: Value, coordinates: list[Value]) -> None:
    """Fills an acquired buffer from a tensor map. If `is_shared`, each block of a pair loads half for both."""
    _check_coordinates(coordinates)


@declare("value: tile, *coordinates: i32", "", Effect.WRITE, map=_MAP, grid=_GRID, buffers=Attribute(int, 1))
def tma_store(op: Op, value: Value, coordinates: list[Value]) -> None:
    """Each warp of a `grid` of warpgroups stores its rows through a tensor map, staged in `buffers` boxes in turn."""
    require(len(shape_of(value)) == 2 and element_name(value) != "ptr", "it stores a matrix of numbers")
    _check_coordinates(coordinates)


@declare("", "", Effect.ORDERED)
def tma_store_wait(op: Op) -> None:
    """Waits until this warp's TMA stores have reached memory."""


@declare("", "", Effect.ORDERED)
def proxy_fence(op: Op) -> None:
    """Orders each thread's earlier accesses to global memory before those that TMA makes later."""


@declare("", "index: i32")
def consumer_id(op: Op, result: Value) -> None:
    """Which of two consumers that take turns runs this code."""


@declare("is_shared: i1", "", Effect.ORDERED)
def take_turn(op: Op, is_shared: Value) -> None:
    """If a program came before, waits for the other consumer's `tile.pass_turn`, and takes its place in the rings."""


@declare("is_shared: i1", "", Effect.ORDERED)
def pass_turn(op: Op, is_shared: Value) -> None:
    """If a program comes after, hands the rings to the other consumer. Slots that are held must still be released."""


@declare("", "", Effect.ORDERED)
def take_baton(op: Op) -> None:
    """Each warpgroup of the consumer waits for the `tile.pass_baton` of the one before it. The first starts with it."""


@declare("", "", Effect.ORDERED)
def pass_baton(op: Op) -> None:
    """Lets the next warpgroup through its `tile.take_baton`. No barrier may lie between the two."""
