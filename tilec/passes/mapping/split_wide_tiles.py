"""Spreads tiles that would not fit a block's registers over more warps, or over a cluster of blocks.

    %row = tile.load ... : tensor<65536xbf16>  ->  %row = tile.load ... : tensor<65536xbf16>
                                                   } attributes {tile.blocks_per_program = 8, ...}

A cluster suits a program that works along one long row, so that its blocks communicate only in reductions. Each block
then stays small enough for several to share a multiprocessor, and one can load while another computes.
"""

import dataclasses
from itertools import takewhile

from mlir import ir

from tilec.analysis.strategy import observes_its_block
from tilec.errors import CompilationError
from tilec.ir.declare import Op, Trait, set_attribute
from tilec.ir.gpu_ops import Cluster
from tilec.ir.hardware import BLOCKS_PER_PROGRAM, CLUSTER_IS_ASKED
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of, remark, set_options
from tilec.ir.ops import AnyAtomic, Arange, Broadcast, Dot, Item, Load, Reduce, Reshape, Splat, Store
from tilec.ir.rewrite import erase
from tilec.ir.traverse import is_elementwise, is_used, walk
from tilec.ir.types import is_tile, shape_of, size_of
from tilec.ir.upstream import Control, For
from tilec.layout.registers import power_of_two_part
from tilec.passes.invariants import none_left
from tilec.passes.registry import tile_pass
from tilec.targets import MAX_CLUSTER, MAX_WARPS, WARP_SIZE

_MOST_VALUES = 128
"""Elements of one tile in one thread, past which the tile is sure to spill."""
_MOST_ACCUMULATORS = 192
_MOST_BESIDE_DOTS = 256
"""Larger, since such a tile is most often an operand on its way to shared memory."""
_ROW_VALUES, _FEWEST_ROW_VALUES = 64, 16
ROW_WARPS = 8
_CHUNK_VALUES = 32


@tile_pass(ensures=none_left(Cluster))
def split_wide_tiles(module: ir.Module) -> None:
    """Give very large tiles more warps, or a cluster of blocks."""
    kernel, options = kernel_of(module), options_of(module)
    makers = [op for op in walk(kernel) if any(map(is_tile, op.results))]
    has_dots = any(isinstance(op, Dot) for op in makers)
    if requests := walk(kernel, Cluster):
        _spread_as_asked(module, requests, max((size_of(tile) for op in makers for tile in op.results), default=1))
    if requests or not makers or walk(kernel, Trait.EXPLICIT) or observes_its_block(kernel):
        return

    def most_values(op: Op) -> int:
        return _MOST_ACCUMULATORS if isinstance(op, Dot) else _MOST_BESIDE_DOTS if has_dots else _MOST_VALUES

    widest = max(makers, key=lambda op: max(map(size_of, op.results)) / most_values(op))
    size = max(map(size_of, widest.results))
    warps, blocks = options.num_warps, 1
    row_block = _ROW_VALUES * ROW_WARPS * WARP_SIZE
    # A loop over chunks that fit its warps already overlaps its loads, and would sync the cluster in every trip.
    is_chunked = size <= _CHUNK_VALUES * warps * WARP_SIZE and any(isinstance(op.parent, For) for op in makers)
    if (
        options.gpu.has_clusters
        and size > row_block
        and not is_chunked
        and all(_suits_cluster(op, size) for op in walk(kernel))
    ):
        warps = ROW_WARPS
        # Blocks of half the size are faster still, while the cluster stays small enough to schedule easily.
        held = size * _rows_loaded_first(kernel, size)
        while blocks < min(options.cluster_limit, power_of_two_part(size) // 1024) and (
            held > row_block * blocks or (2 * held > row_block * blocks and blocks < MAX_CLUSTER // 2)
        ):
            blocks *= 2
    while size > most_values(widest) * warps * blocks * WARP_SIZE and warps * 2 <= MAX_WARPS:
        warps *= 2
    if blocks > 1:
        set_attribute(module.operation, BLOCKS_PER_PROGRAM, blocks)
        remark(module, widest, f"a row of {size} is spread over a cluster of {blocks} blocks of {warps} warps")
    elif warps != options.num_warps:
        remark(module, widest, f"a tile of {size} elements does not fit {options.num_warps} warps, so it gets {warps}")
    set_options(module, dataclasses.replace(options, num_warps=warps))


def _rows_loaded_first(kernel: Op, size: int) -> int:
    """Before the first reduction, so that they are all held across it."""
    early = takewhile(lambda op: not isinstance(op, Reduce), walk(kernel)) if walk(kernel, Reduce) else ()
    return max(sum(isinstance(op, Load) and size_of(op.result) == size for op in early), 1)


def cluster_sizes(module: ir.Module) -> list[int]:
    """The numbers of blocks that could share the kernel's rows, with two whole vectors for each thread."""
    ops, options = walk(kernel_of(module)), options_of(module)
    size = max((size_of(tile) for op in ops for tile in op.results), default=1)
    most = min(options.cluster_limit, power_of_two_part(size) // (_FEWEST_ROW_VALUES * ROW_WARPS * WARP_SIZE))
    if most < 2 or not options.gpu.has_clusters or not all(_suits_cluster(op, size) for op in ops):
        return []
    return [1 << shift for shift in range(1, most.bit_length())]


def _spread_as_asked(module: ir.Module, requests: list[Cluster], size: int) -> None:
    kernel, blocks = kernel_of(module), requests[0].blocks
    threads = blocks * options_of(module).num_warps * WARP_SIZE
    for op in walk(kernel):
        if isinstance(op, Cluster) and (op.blocks != blocks or size % threads):
            message = f"a kernel has one size of cluster, whose threads ({threads}) must divide its rows ({size})"
            raise CompilationError(message, source_location(op))
        if not _suits_cluster(op, size):
            raise CompilationError(
                "a cluster's blocks share whole rows, and meet only in reductions", source_location(op)
            )
    if blocks > (limit := options_of(module).cluster_limit):
        remark(module, requests[0], f"the GPU has no room for a cluster of {blocks} blocks, so it gets {limit}")
    if limit > 1:
        set_attribute(module.operation, BLOCKS_PER_PROGRAM, min(blocks, limit))
    set_attribute(module.operation, CLUSTER_IS_ASKED, True)
    for request in requests:
        erase(request)


def _suits_cluster(op: Op, size: int) -> bool:
    """Whether data moves between threads only in reductions."""
    tiles = [value for value in (*op.operands, *op.results) if is_tile(value)]
    if any(size_of(tile) not in (1, size) or size_of(tile) != max(shape_of(tile)) for tile in tiles):
        return False
    if isinstance(op, AnyAtomic):
        return not is_used(op.result)
    if isinstance(op, Load):
        return not op.volatile
    stays_in_thread = isinstance(op, Item | Store | Splat | Arange | Broadcast | Reshape) or is_elementwise(op)
    return not tiles or stays_in_thread or isinstance(op, Reduce | Control) or op.has(Trait.TERMINATOR)
