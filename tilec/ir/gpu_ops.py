"""The ops that passes introduce as they map a kernel onto the GPU.

A *ring* is a queue of slots in shared memory. Fillers acquire a slot, copy into its buffers and publish it; readers
wait for the oldest slot that they have not seen, and release the oldest that they hold. The ring keeps its own place,
so it runs on across loops.
"""

from typing import Literal

from tilec.ir.declare import (
    BufferOperand,
    BufferResult,
    Effect,
    FlagOperand,
    IndexOperand,
    IndexOperands,
    Op,
    Operand,
    Operands,
    Result,
    Results,
    RingOperand,
    TileOperand,
    TileResult,
    Trait,
    require,
    typed,
)
from tilec.ir.ops import Access, Product, ThreadAccess, same_element, same_shape
from tilec.ir.types import bits_of, element_name, element_of, is_buffer, is_tile, pointee_of, shape_of, shared_layout_of
from tilec.ir.upstream import Function, If, Yield

TMA_SUMS = "f32", "f16", "bf16"


class BlockId(Op):
    """In a persistent kernel, this block's index."""

    result: Result = "i32"


class NumBlocks(Op):
    """In a persistent kernel, how many blocks share the programs."""

    result: Result = "i32"


class Transfer(Op, abstract=True):
    """Gives the same tile, held in another way."""

    source: TileOperand
    result: TileResult

    def check(self) -> None:
        same_shape(self.source, self.result)
        same_element(self.source, self.result)


class ConvertLayout(Transfer, traits=[Trait.COPIES_ELEMENTS]):
    """The same tile in another layout. A source without a layout is computed in place, from its coordinates."""


class Pin(Transfer, traits=[Trait.EXPLICIT]):
    """The same tile, which `assign-layouts` must give this layout."""

    layout: str


class ToShared(Transfer, traits=[Trait.EXPLICIT]):
    """A new buffer that holds the tile."""

    result: BufferResult


class FromShared(Transfer, effect=Effect.READ, traits=[Trait.EXPLICIT]):
    """What a buffer holds."""

    source: BufferOperand


class Transposed(Op):
    """The same bytes, seen as the transposed tile."""

    source: BufferOperand
    result: BufferResult

    def check(self) -> None:
        are_transposes = shared_layout_of(self.source).transposed() == shared_layout_of(self.result)
        require(are_transposes, "the layouts must be transposes")


class IsProducer(Op, traits=[Trait.EXPLICIT]):
    """Whether producer warps run this code. `assign-roles` makes a copy of the kernel for each answer."""

    result: Result = "i1"


class Role(Op):
    """The condition of an `scf.if` that only these warps enter. With two `copies`, each has that many warps.

    A kernel has no roles, or a producer and then a consumer, which run at once.
    """

    role: Literal["producer", "consumer"]
    warps: int
    copies: int = 1
    result: Result = "i1"

    @property
    def branch(self) -> If:
        branch = typed(next(iter(self.result.uses)).owner)
        assert isinstance(branch, If)
        return branch

    def check(self) -> None:
        for user in (typed(use.owner) for use in self.result.uses):
            is_plain = isinstance(user, If) and not user.results and not user.regions[1].blocks
            is_outermost = is_plain and isinstance(user.parent, Function) and user == self.branch
            require(is_outermost, "it is only for one scf.if of the kernel's body, with no results and no else")


class Cluster(Op, effect=Effect.ORDERED):
    """Asks `split-wide-tiles` to spread each program over this many blocks."""

    blocks: int


class Fetch(Access, effect=Effect.READ):
    """A load into a new buffer. Where `is_view` holds, the tensor map gives the same tile at these coordinates."""

    other: TileOperand
    is_view: FlagOperand
    coordinates: IndexOperands
    result: BufferResult
    map: int = -1

    def check(self) -> None:
        self.check_data(self.other, self.result)


class AnyMma(Product, abstract=True, effect=Effect.READ):
    a: Operand
    b: BufferOperand
    unit: Literal["wgmma", "mma.sync", "fma"]
    grid: tuple[int, ...]
    tf32x3: bool = False
    k_run: int = 0

    def check(self) -> None:
        super().check()
        require(not self.tf32x3 or (self.unit, element_name(self.a)) == ("mma.sync", "f32"), "tf32x3 needs mma.sync")
        takes_runs = (
            self.unit == "mma.sync" and bits_of(self.b) == 16 and shape_of(self.a)[1] % (4 * self.k_run or 1) == 0
        )
        require(not self.k_run or (takes_runs and self.k_run == 4), "k_run must be 0, or 4 on 16-bit mma.sync")
        require(len(self.grid) == 2 and min(self.grid) > 0, "the grid must be two positive counts")
        require(self.batches == 1 or self.unit != "wgmma", "wgmma takes no batches")


class Mma(AnyMma, traits=[Trait.EXPLICIT]):
    """A dot on a `grid` of units. A is a buffer or a tile.

    With a `k_run`, a thread holds that many neighbours along k in both operands, where `mma.sync` would give it two.
    """


class MmaStart(AnyMma):
    """Starts a wgmma. Its result is in flight until a `tile.mma_wait`, and until then only another may add to it."""

    def check(self) -> None:
        super().check()
        for user, index in ((typed(use.owner), use.operand_number) for use in self.result.uses):
            adds = isinstance(user, MmaStart) and index == 2
            require(adds or isinstance(user, MmaWait | Yield), f"{user.name} uses its result before a tile.mma_wait")


class MmaWait(Op, effect=Effect.ORDERED):
    """Waits for all but the latest `pending` wgmmas. Their accumulators pass through; their buffers live until here."""

    values: Operands
    landed: Results
    pending: int

    def check(self) -> None:
        require(all(is_tile(value) or is_buffer(value) for value in self.values), "it takes tiles and buffers")
        tiles = [value.type for value in self.values if is_tile(value)]
        require(tiles == [result.type for result in self.landed], "each tile must have its result")


class Ring(Op, effect=Effect.ORDERED, traits=[Trait.EXPLICIT]):
    """A ring, whose readers learn of a full slot through `cp.async` groups or through mbarriers.

    An `explicit` one is the kernel's own: no pass resizes it or moves its filling.
    """

    slots: int
    slot_bytes: int
    signal: Literal["groups", "mbarriers"] = "groups"
    explicit: bool = False
    result: Result = "!tile.ring_handle"

    def check(self) -> None:
        require(self.slots > 0 and self.slot_bytes > 0, "it needs a positive size")


class RingUse(Op, abstract=True, effect=Effect.ORDERED):
    handle: RingOperand

    @property
    def ring(self) -> Ring:
        ring = typed(self.handle.owner)
        assert isinstance(ring, Ring)
        return ring


class RingAcquire(RingUse):
    """Waits until the next slot is free, and gives its number."""

    result: Result = "i32"


class RingBuffer(RingUse, effect=Effect.NONE):
    """The buffer at an offset in a slot."""

    slot: IndexOperand
    result: BufferResult
    offset: int


class RingPublish(RingUse):
    """The acquired slot is full once its copies land. An `empty` one has no slot, and only counts as a group."""

    empty: bool = False


class RingWait(RingUse):
    """Waits until the next slot is full, and gives its number. With groups, at least `pending` came after it."""

    pending: int = 0
    result: Result = "i32"


class RingRelease(RingUse):
    """Gives back the oldest slot that the readers hold."""


class Copy(ThreadAccess, effect=Effect.ORDERED, traits=[Trait.FILLS_BUFFER, Trait.EXPLICIT]):
    """Loads into an acquired buffer: with `cp.async` where `other` is zero and 4 bytes or more move at once."""

    other: TileOperand
    buffer: BufferOperand
    demand: Literal["", "tma", "multicast"] = ""


class Prefetch(Access, effect=Effect.ORDERED):
    """Asks for memory to be brought into L2, at the first of each `run` of elements `along` an axis. It is a hint."""

    run: int = 1
    along: int = 0


class CopyScalar(Access, effect=Effect.ORDERED, traits=[Trait.FILLS_BUFFER]):
    """One thread loads an element, or zero where the mask fails, into an acquired buffer with `cp.async`."""

    mask: FlagOperand
    buffer: BufferOperand

    def check(self) -> None:
        self.check_data()
        has_room = shape_of(self.buffer) == (1, 1) and element_of(self.buffer) == pointee_of(self.pointer)
        require(has_room, "it needs room for one element")


class TmaLoad(Op, effect=Effect.ORDERED, traits=[Trait.FILLS_BUFFER]):
    """Fills an acquired buffer from a tensor map. If `is_shared`, each block of a pair loads half for both."""

    buffer: BufferOperand
    is_shared: FlagOperand
    coordinates: IndexOperands
    map: int


class TmaStore(Op, effect=Effect.WRITE):
    """Each warp of a `grid` of warpgroups stores its rows through a tensor map, staged in `buffers` boxes in turn.

    One that `adds` is a relaxed atomic for each element. Those that are `apart` need no order with one another, or
    with themselves on other trips of their innermost loop: they touch different elements, or were asked to be relaxed.
    """

    value: TileOperand
    coordinates: IndexOperands
    map: int
    grid: tuple[int, ...]
    buffers: int = 1
    adds: bool = False
    apart: bool = False

    def check(self) -> None:
        require(len(shape_of(self.value)) == 2 and element_name(self.value) != "ptr", "it stores a matrix of numbers")
        require(not self.adds or element_name(self.value) in TMA_SUMS, f"it adds only {', '.join(TMA_SUMS)}")


class TmaStoreWait(Op, effect=Effect.ORDERED):
    """Waits until this warp's TMA stores have reached memory."""


class ProxyFence(Op, effect=Effect.ORDERED):
    """Orders each thread's earlier accesses to global memory, or to `shared` memory, before TMA's later ones."""

    shared: bool = False


class ConsumerId(Op):
    """Which of two consumers that take turns runs this code."""

    result: Result = "i32"


class TakeTurn(Op, effect=Effect.ORDERED):
    """If a program came before, waits for the other consumer's `tile.pass_turn`, and takes its place in the rings."""

    is_needed: FlagOperand


class PassTurn(Op, effect=Effect.ORDERED):
    """If a program comes after, hands the rings to the other consumer. Slots that are held must still be released."""

    is_needed: FlagOperand


class OrderWait(Op, effect=Effect.ORDERED):
    """An ordering barrier: each warpgroup waits for the `tile.order_arrive` of the one before it, in a circle."""


class OrderArrive(Op, effect=Effect.ORDERED):
    """Lets the next warpgroup through its `tile.order_wait`. No barrier may lie between the two."""
