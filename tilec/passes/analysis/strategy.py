"""Which of Hopper's features a kernel gets when its options leave the choice to the compiler."""

import re
from collections.abc import Iterable

from mlir import ir

from tilec.ir.declare import attribute
from tilec.ir.hardware import COPIES, PROGRAMS, is_wgmma, role_of, threads_of, tiling_of
from tilec.ir.module import kernel_of, options_of
from tilec.ir.rewrite import Liveness
from tilec.ir.traverse import ancestors, body_of, walk
from tilec.ir.types import bytes_of, is_tile, shared_layout_of, size_of
from tilec.passes.analysis.memory import Memory
from tilec.passes.analysis.run_ahead import fillers_of, why_not_ahead
from tilec.target import REGISTERS_PER_BLOCK, WARP_SIZE, WARPGROUP_WARPS

MOST_CONSUMER_WARPS = 16
_REGISTERS_BESIDE_WGMMA = 30
_REGISTERS_PER_THREAD = 256
_SHARE_FOR_TILES = 3 / 4
_PLACE_IN_BLOCK = re.compile(r"%(n?tid|n?warpid|n?ctaid|n?clusterid|cluster_\w+)\b|\bbar(rier)?\.(?!warp)")


def observes_its_block(kernel: ir.Operation) -> bool:
    """Whether inline PTX could tell if a program were anything but one block of `num_warps` warps."""
    return any(_PLACE_IN_BLOCK.search(attribute(op, "text")) for op in walk(kernel, "tile.inline_ptx"))


def has_chained_dots(kernel: ir.Operation) -> bool:
    return any(is_tile(mma.operands[0]) for mma in walk(kernel, "tile.mma"))


def has_room_for_producer(module: ir.Module, consumers: int = 1) -> bool:
    """ptxas wants each wgmma to fit the registers that a thread starts with, whatever it is given later."""
    threads = options_of(module).num_warps * WARP_SIZE
    registers = REGISTERS_PER_BLOCK // (consumers * threads + WARPGROUP_WARPS * WARP_SIZE) // 8 * 8
    widths = (tiling_of(mma, threads).atom.shape[1] for mma in walk(kernel_of(module), "tile.mma") if is_wgmma(mma))
    return max(widths, default=0) // 2 + _REGISTERS_BESIDE_WGMMA <= registers


def fits_in_registers(module: ir.Module, loop: ir.Operation, tiles: Iterable[ir.Value]) -> bool:
    """Whether a loop can hold these beside what it carries, and still have registers for addresses and the like."""
    role = role_of(loop)
    consumers = attribute(role, COPIES, 1) if role else 1
    registers = min(REGISTERS_PER_BLOCK // consumers, threads_of(module, loop) * _REGISTERS_PER_THREAD)
    words = sum(size_of(tile) * bytes_of(tile) // 4 for tile in (*tiles, *filter(is_tile, loop.results)))
    return bool(words <= registers * _SHARE_FOR_TILES)


def _has_own_schedule(kernel: ir.Operation) -> bool:
    ops = walk(kernel, "tile.ring", "tile.is_producer", "scf.execute_region")
    return any(op.name != "tile.ring" or attribute(op, "explicit") for op in ops)


def is_better_as_two_blocks(module: ir.Module) -> bool:
    """Whether a loop that computes its dots' operands is small enough for two blocks on a multiprocessor.

    Neither has a producer. The arithmetic outweighs the dots, and four warpgroups hide more of that than two do.
    """
    kernel, options = kernel_of(module), options_of(module)
    if options.num_warps != 2 * WARPGROUP_WARPS or options.maxnreg is not None or _has_own_schedule(kernel):
        return False
    loops = walk(kernel, "scf.for")
    stages_operands = any(walk(loop, "tile.to_shared") for loop in loops if PROGRAMS not in loop.attributes)
    if not has_chained_dots(kernel) and not stages_operands:
        return False
    if options.warp_specialize or not options.is_hopper or not all(map(is_wgmma, dots := walk(kernel, "tile.mma"))):
        return False
    if any(walk(loop, "tile.copy") for loop in loops):  # Its addresses would not fit.
        return False
    loaded = [op.result for loop in loops for op in walk(loop, "tile.load") if is_tile(op.result)]
    words = max(sum(size_of(dot.result) for dot in dots if dot.block == each.block) for each in dots)
    words += sum(map(size_of, loaded))
    if len(dots) == 1:  # Nothing else is there to make room for the operands that it works on.
        words += sum(size_of(op.result) // 2 for loop in loops for op in walk(loop, "tile.from_shared"))
    shared = sum(attribute(ring, "slots") * attribute(ring, "slot_bytes") for ring in walk(kernel, "tile.ring"))
    shared += sum(shared_layout_of(op.result).bytes for op in walk(kernel, "tile.to_shared"))
    return bool(2 * words <= REGISTERS_PER_BLOCK * _SHARE_FOR_TILES and 2 * shared < options.shared_bytes)


def rings_for_producer(module: ir.Module) -> list[ir.Operation]:
    """The rings that producer warps should fill; none if the kernel should not be specialised."""
    kernel, options, memory = kernel_of(module), options_of(module), Memory(module)
    if options.warp_specialize is False or not options.is_hopper or _has_own_schedule(kernel):
        return []
    if (
        options.num_warps % WARPGROUP_WARPS
        or options.num_warps > MOST_CONSUMER_WARPS
        or not has_room_for_producer(module)
        or observes_its_block(kernel)
    ):
        return []
    rings = [ring for ring in walk(kernel, "tile.ring") if not why_not_ahead(memory, fillers_of(ring), kernel)]
    if options.warp_specialize:
        return rings
    if options.maxnreg is not None:  # Producer warps would set their own.
        return []
    by_tma = [ring for ring in rings if attribute(ring, "signal") == "mbarriers"]
    if not any(attribute(ring, "slots") > 1 for ring in by_tma) or not any(map(is_wgmma, walk(kernel))):
        return []
    # One warpgroup leaves the tensor cores idle between its chained dots; it needs other blocks beside it instead.
    if (options.num_warps == WARPGROUP_WARPS and has_chained_dots(kernel)) or is_better_as_two_blocks(module):
        return []
    return [ring for ring in rings if ring in by_tma or attribute(ring, "slots") > 1]


def control_around(ops: list[ir.Operation], *names: str) -> Liveness:
    """What decides how often these ops run, as far as loops or branches with these names do."""
    controls = {outer for op in ops for outer in ancestors(op) if outer.name in names}
    return Liveness(controls)


def depends_on(needed: Liveness, name: str) -> list[ir.Operation]:
    return [op for op in needed.ops if op.name == name]


def program_loop(role_or_kernel: ir.Operation) -> ir.Operation | None:
    return next((op.operation for op in body_of(role_or_kernel) if PROGRAMS in op.attributes), None)
