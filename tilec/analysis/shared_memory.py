"""How much shared memory each op owns, and when. The allocator, the barriers and the lowering all go by this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from mlir import ir

from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import ConvertLayout, Ring, TmaStore, ToShared
from tilec.ir.hardware import WINDOW, blocks_per_program, threads_of, view_of
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import AnyAtomic, Fold, Gather, Histogram, Load, Reduce, Reshape, Scan, Slice, ThreadAccess
from tilec.ir.traverse import is_used, walk
from tilec.ir.types import bytes_of, has_layout, is_tile, layout_of, pointee_of, shape_of, shared_layout_of, size_of
from tilec.layout.registers import Digit, Mode, Point, RegisterLayout, placed
from tilec.layout.shared import CHUNK_BYTES, MAX_SWIZZLE_BYTES, SharedLayout, padded_mapping
from tilec.layout.shuffles import plan_shuffles, plan_swaps
from tilec.layout.swizzle import SwizzledLayout
from tilec.targets import WARP_SIZE
from tilec.targets.rates import BARRIER_CYCLES

BUFFER_ALIGNMENT = 1024
"""The period of the widest swizzle."""
VECTOR_ALIGNMENT = 128
"""What TMA asks of a buffer with no swizzle."""
MBARRIER_BYTES = 8
CLUSTER_BUFFERS = 2
"""A reduction across a cluster alternates between its buffers, so a loop needs no barrier of the cluster."""
TURN_BYTES = 16
"""For each of two consumers that take turns, its slot and parity in a ring."""
WARP_ROWS = 16
SMALLEST_ASYNC_BYTES = 4
"""The least that one `cp.async` copies."""
EXCHANGE_BYTES = 20 * 1024
MOST_BINS = 8192

Mover = ConvertLayout | Gather | Slice
"""The ops that can take their source through shared memory one window at a time."""


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


@dataclass(frozen=True)
class Exchange:
    """A conversion goes through shared memory one `chunk` of the tile at a time."""

    chunk: Point
    mapping: SwizzledLayout
    bytes: int


@cache
def plan_exchange(source: RegisterLayout, target: RegisterLayout, element_bytes: int) -> Exchange:
    axes = range(len(source.shape))

    def access_bytes(axis: int) -> int:
        return sum(min(layout.run(axis) * element_bytes, CHUNK_BYTES) for layout in (source, target))

    def most_lanes(axis: int) -> int:
        return max(math.prod(mode.extent for mode in _lane_modes(layout, axis)) for layout in (source, target))

    inner = max(reversed(axes), key=lambda axis: (access_bytes(axis), most_lanes(axis)))
    chunk = tuple(math.lcm(source.span(axis), target.span(axis)) for axis in axes)
    for axis in (inner, *reversed(axes)):
        longer = range(chunk[axis], source.shape[axis] + 1, chunk[axis])
        row_bytes = math.prod(chunk) // chunk[axis] * element_bytes
        fitting = [
            extent for extent in longer if source.shape[axis] % extent == 0 and extent * row_bytes <= EXCHANGE_BYTES
        ]
        chunk = placed(chunk, axis, max(fitting, default=chunk[axis]))
    runs = tuple(math.gcd(chunk[axis], max(_lane_step(source, axis), _lane_step(target, axis))) for axis in axes)
    mapping = padded_mapping(chunk, element_bytes, inner, runs)
    return Exchange(chunk, mapping, mapping.layout.cosize - 1 + element_bytes)


@cache
def converts_by_shuffles(source: RegisterLayout, target: RegisterLayout, element_bytes: int) -> bool:
    """Whether that is possible, and takes the shared memory's pipe no longer than an exchange through it would."""
    exchange = exchange_cycles(source, target, element_bytes)
    if len(target.values) > exchange or not (plan := plan_shuffles(source, target)):
        return False
    swaps = plan_swaps(source, target)
    shuffles = len(swaps) * len(plan) // 2 if swaps else sum(map(len, plan.values()))
    return shuffles * max(element_bytes // 4, 1) <= exchange


def exchange_cycles(source: RegisterLayout, target: RegisterLayout, element_bytes: int) -> float:
    """For one warp. A shuffle takes one such cycle, as does a word for each lane."""
    return (len(source.values) + len(target.values)) * max(element_bytes / 4, 0.5) + 2 * BARRIER_CYCLES


def _lane_modes(layout: RegisterLayout, axis: int) -> list[Mode]:
    return [digit.mode for digit in layout.digits if digit.is_lane and digit.mode.axis == axis]


def _lane_step(layout: RegisterLayout, axis: int) -> int:
    """How far apart along `axis` the lanes of a warp are. 1 if they do not spread along it."""
    return min((mode.stride for mode in _lane_modes(layout, axis)), default=1)


def bins_at_once(histogram: Histogram) -> int:
    """How many bins are in shared memory together. A histogram with more goes over its values several times."""
    bins, span = size_of(histogram.result), layout_of(histogram.result).span(0)
    return max((count for count in range(span, MOST_BINS + 1, span) if bins % count == 0), default=span)


def slices_in_place(op: Slice, layout: RegisterLayout) -> bool:
    """Whether each thread already holds its elements."""
    span = layout.span(op.axis)
    return span == 1 or (op.step == 1 and op.start % span == 0 == shape_of(op.result)[op.axis] % span)


def reads_by_index(op: Op) -> bool:
    """Whether an op puts its whole operand in shared memory, for each thread to pick from."""
    if not isinstance(op, Gather | Slice | Reshape) or not has_layout(op.result):
        return False
    if isinstance(op, Reshape):
        source, result = (layout_of(tile).mapping[0].table() for tile in (op.source, op.result))
        return bool((source != result).any())
    return not (_gathers_by_shuffles(op) if isinstance(op, Gather) else slices_in_place(op, layout_of(op.source)))


def window_of(op: Mover) -> Point:
    """The shape of the part of its source that is in shared memory at one time."""
    if WINDOW in op.attributes or not isinstance(op, ConvertLayout):
        return tuple(attribute(op, WINDOW, shape_of(op.source)))
    return plan_exchange(layout_of(op.source), layout_of(op.result), bytes_of(op.result)).chunk


def _gathers_by_shuffles(op: Gather) -> bool:
    """Whether each warp holds the lines that it picks from, and a shuffle for each part of one is the quicker way."""
    source, result = layout_of(op.source), layout_of(op.result)
    across = placed(source.shape, op.axis, 1)
    if warp_digits(source, op.axis) or source.collapsed(across) != result.collapsed(across):
        return False
    shuffles = len(result.values) * len(source.offsets_along(op.axis)) * max(bytes_of(op.source) // 4, 1)
    return shuffles <= exchange_cycles(source, result, bytes_of(op.source))


def warp_digits(layout: RegisterLayout, axis: int) -> list[Digit]:
    return [digit for digit in layout.digits if digit.mode.axis == axis and not digit.is_lane]


def partial_offsets(tiles: Sequence[ir.Value], count: int) -> list[int]:
    """Where each tile's `count` partial results start, then where the last ends. Each takes at least a word."""
    offsets = [0]
    for tile in tiles:
        offsets.append(aligned(offsets[-1] + count * max(bytes_of(tile), 4), CHUNK_BYTES))
    return offsets


def partials_bytes(op: Fold, layout: RegisterLayout) -> int:
    """What the warps of a reduction or a scan pass to one another."""
    if not (digits := warp_digits(layout, op.axis)):
        return 0
    size = math.prod(layout.shape)
    if isinstance(op, Scan):
        return partial_offsets(op.tiles, size // min(digit.mode.stride for digit in digits))[-1]
    parts = math.prod(digit.mode.extent for digit in digits)
    return partial_offsets(op.tiles, size // layout.shape[op.axis] * parts)[-1]


def shares_result(op: Op) -> bool:
    """Whether one thread performs an access for all that hold the element, and must pass them the result."""
    if not isinstance(op, AnyAtomic) and not (isinstance(op, Load) and op.volatile):
        return False
    return is_used(op.result) and (not is_tile(op.result) or layout_of(op.result).is_replicated)


def store_box(module: ir.Module, op: TmaStore) -> SharedLayout:
    """The part of a tile that one warp stages in shared memory for one TMA instruction."""
    width, axis = bytes_of(op.value), view_of(module, op).contiguous_axis
    return SharedLayout.widest((WARP_ROWS, box_columns(op.value, op.grid)), width, axis)


def box_columns(stored: ir.Value, grid: Sequence[int]) -> int:
    return math.gcd(shape_of(stored)[1] // grid[1], MAX_SWIZZLE_BYTES // bytes_of(stored))


def scratch_bytes(op: Op) -> int:
    """The shared memory that an op uses only while it runs, to pass values between threads."""
    if isinstance(op, Mover) and WINDOW in op.attributes:
        return math.prod(window_of(op)) * bytes_of(op.result)
    if isinstance(op, ConvertLayout) and has_layout(op.source):
        conversion = layout_of(op.source), layout_of(op.result), bytes_of(op.result)
        return 0 if converts_by_shuffles(*conversion) else plan_exchange(*conversion).bytes
    if isinstance(op, Fold):
        return partials_bytes(op, layout_of(op.tiles[0]))
    if isinstance(op, Histogram):
        return bins_at_once(op) * bytes_of(op.result)
    if reads_by_index(op) or shares_result(op):
        return size_of(op.operands[0]) * bytes_of(op.result)
    return 0


def is_staged(op: Op) -> bool:
    return isinstance(op, ThreadAccess) and op.staged


def piece_bytes(op: ThreadAccess, layout: RegisterLayout, axis: int) -> int:
    """What one warp stages at a time, with room for any shift."""
    return len(layout.offsets_along(axis)) * WARP_SIZE * bytes_of(pointee_of(op.pointer)) + CHUNK_BYTES


def staging_bytes(module: ir.Module) -> int:
    """Of one warp. All staged accesses use the same."""
    staged = (op for op in walk(kernel_of(module), ThreadAccess) if op.staged)
    return max(piece_bytes(op, layout_of(op.pointer), op.along) for op in staged)


def reduces_across_cluster(module: ir.Module, op: Op) -> bool:
    return isinstance(op, Reduce) and blocks_per_program(module) > 1


def owned_bytes(module: ir.Module, op: Op) -> int:
    if isinstance(op, Ring):
        return op.slots * op.slot_bytes
    if isinstance(op, ToShared):
        return shared_layout_of(op.result).bytes
    if isinstance(op, TmaStore):
        return op.buffers * threads_of(module, op) // WARP_SIZE * store_box(module, op).bytes
    if is_staged(op):
        return options_of(module).num_warps * cached(staging_bytes, module)
    return scratch_bytes(op) * (CLUSTER_BUFFERS if reduces_across_cluster(module, op) else 1)
