"""Whether a kernel may have the producer that its plan or its launch asks for, and what that leaves its consumers."""

import re
from collections.abc import Iterable

from mlir import ir

from tilec.analysis.memory import Memory
from tilec.analysis.occupancy import registers_for
from tilec.analysis.room import spare_bytes
from tilec.analysis.run_ahead import fillers_of, why_not_ahead
from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import AnyMma, Fetch, IsProducer, Ring, Role
from tilec.ir.hardware import PERSISTENT, PLANNED_PRODUCER, PROGRAMS, is_wgmma, producer_role, tiling_of
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import AnyAtomic, InlinePtx, Load, Print
from tilec.ir.rewrite import BackwardSlice
from tilec.ir.traverse import ancestors, is_used, ops_in, values_in, walk
from tilec.ir.types import is_tile, shape_of, size_of
from tilec.ir.upstream import Control, For, Loop, While
from tilec.layout.tiling import REGISTERS_BESIDE_WGMMA
from tilec.targets import (
    REGISTER_GRAIN,
    REGISTERS_PER_BLOCK,
    THREAD_REGISTERS,
    WARP_SIZE,
    WARPGROUP_WARPS,
    spare_parameter_bytes,
)

MOST_CONSUMER_WARPS = 16
PRODUCER_REGISTERS, COPYING_PRODUCER_REGISTERS = 40, 72
"""For a producer that starts TMA loads and copies vectors, and for one whose threads copy matrices."""
_PLACE_IN_BLOCK = re.compile(r"%(n?tid|n?warpid|n?ctaid|n?clusterid|cluster_\w+)\b|\bbar(rier)?\.(?!warp)")


def observes_its_block(kernel: Op) -> bool:
    """Whether inline PTX could tell if a program were anything but one block of `num_warps` warps."""
    return any(_PLACE_IN_BLOCK.search(op.text) for op in walk(kernel, InlinePtx))


def why_one_block_each(module: ir.Module) -> str | None:
    """The reason, if any, why each program must be a block of its own, with the warps that the launch gives."""
    kernel = kernel_of(module)
    if _may_wait(kernel, cached(Memory, module)):
        return "its programs may wait for one another"
    if observes_its_block(kernel):
        return "its inline PTX asks which thread or block runs it"
    if spare_parameter_bytes(len(kernel.body.arguments)) < 0:
        return "its arguments leave no room for the size of the grid"
    return "it prints" if walk(kernel, Print) else None


def _may_wait(kernel: Op, memory: Memory) -> bool:
    """To wait, a program must ask again and again."""
    if any(not op.pure for op in walk(kernel, InlinePtx)):  # It may hold a loop of its own.
        return True
    writes = [access for _, access in memory.writers(kernel)]
    acquires = any(access.acquires for access in writes)
    for loop in walk(kernel, Loop):
        polls = (op for op, access in memory.writers(loop) if access.acquires or isinstance(op, AnyAtomic))
        if acquires and any(is_used(op.results[0]) for op in polls):
            return True
    for loop in walk(kernel, While):
        tested = (memory.access(op) for op in BackwardSlice([loop]).ops.intersection(walk(loop, Load)))
        if walk(loop, AnyAtomic) or any(read and memory.overlap(read, write) for read in tested for write in writes):
            return True
    return False


def has_room_for_producer(module: ir.Module, consumers: int = 1) -> bool:
    """ptxas wants each wgmma to fit the registers that a thread starts with, whatever it is given later."""
    threads = options_of(module).num_warps * WARP_SIZE
    registers = REGISTERS_PER_BLOCK // (consumers * threads + WARPGROUP_WARPS * WARP_SIZE) // 8 * 8
    widths = (tiling_of(mma, threads).atom.shape[1] for mma in walk(kernel_of(module), AnyMma) if is_wgmma(mma))
    return max(widths, default=0) // 2 + REGISTERS_BESIDE_WGMMA <= registers


def handles_tiles(producer: Role | None) -> bool:
    """If not, one thread does all of its work."""
    return producer is not None and any(map(is_tile, values_in(producer.branch)))


def copies_matrices(producer: Role | None) -> bool:
    tiles = filter(is_tile, values_in(producer.branch)) if producer else ()
    return any(size_of(tile) > max(shape_of(tile)) for tile in tiles)


def consumer_registers(kernel: Op, consumer: Role) -> int:
    """The most that each thread can have, once the producer has given up what it can."""
    threads, producers = consumer.warps * consumer.copies * WARP_SIZE, WARPGROUP_WARPS * WARP_SIZE
    kept = COPYING_PRODUCER_REGISTERS if copies_matrices(producer_role(kernel)) else PRODUCER_REGISTERS
    pool = registers_for(1, threads + producers) * (threads + producers) - kept * producers
    return min(pool // threads // REGISTER_GRAIN * REGISTER_GRAIN, THREAD_REGISTERS)


def has_own_schedule(kernel: Op) -> bool:
    return any(not isinstance(op, Ring) or op.explicit for op in walk(kernel, Ring, IsProducer, Role))


def wants_producer(module: ir.Module, unplanned: bool) -> bool:
    """What the launch says, or else the plan, or else `unplanned`."""
    asked = options_of(module).warp_specialize
    return bool(attribute(module.operation, PLANNED_PRODUCER, unplanned) if asked is None else asked)


def streams_across_programs(module: ir.Module) -> bool:
    """Whether no loop of its own fetches, so that a persistent producer should fetch for the programs that follow."""
    kernel, options = kernel_of(module), options_of(module)
    if not wants_producer(module, unplanned=False) or options.persistent is False or not options.gpu.has_warp_roles:
        return False
    return not any(walk(loop, Fetch) for loop in walk(kernel, Loop)) and not has_own_schedule(kernel)


def rings_for_producer(module: ir.Module) -> list[Ring]:
    """The rings that producer warps should fill; none if the kernel should not be specialised."""
    return [] if why_no_producer(module) else _rings_worth_a_producer(module)


def _rings_worth_a_producer(module: ir.Module) -> list[Ring]:
    is_forced = options_of(module).warp_specialize
    return [ring for ring in _rings_that_may_lead(module) if is_forced or ring.signal == "mbarriers" or ring.slots > 1]


def _rings_that_may_lead(module: ir.Module) -> list[Ring]:
    kernel, memory = kernel_of(module), cached(Memory, module)
    return [ring for ring in walk(kernel, Ring) if not why_not_ahead(memory, fillers_of(ring), kernel)]


def why_no_producer(module: ir.Module) -> str | None:
    return cached(_why_not_wanted, module) or cached(_why_no_room, module)


def _why_no_room(module: ir.Module) -> str | None:
    rings = _rings_worth_a_producer(module)
    # Without a loop to fetch for, it is of use only if it can go on to the next program.
    needs_programs = not any(isinstance(x, Loop) for ring in rings for op in fillers_of(ring) for x in ancestors(op))
    is_persistent = attribute(module.operation, PERSISTENT, needs_programs and not options_of(module).warp_specialize)
    return "shared memory has no room for their rings" if spare_bytes(module, rings, is_persistent) < 0 else None


def _why_not_wanted(module: ir.Module) -> str | None:
    kernel, options = kernel_of(module), options_of(module)
    if options.warp_specialize is False or not options.gpu.has_warp_roles or has_own_schedule(kernel):
        return "the plan, the launch or the target rules them out"
    if options.num_warps % WARPGROUP_WARPS or options.num_warps > MOST_CONSUMER_WARPS:
        return f"they need 4, 8, 12 or 16 other warps, not {options.num_warps}"
    if not has_room_for_producer(module):
        return "they would leave a wgmma too few registers"
    if observes_its_block(kernel):
        return "inline PTX asks which thread or block runs it"
    if options.warp_specialize:
        return None
    if options.maxnreg is not None:
        return "roles set their own register limits, which would override maxnreg"
    if not any(map(is_wgmma, walk(kernel, AnyMma))) or not any(
        ring.signal == "mbarriers" and ring.slots > 1 for ring in _rings_that_may_lead(module)
    ):
        return "no loop prefetches by TMA for wgmma"
    return None if wants_producer(module, unplanned=True) else "the plan does better without them"


def control_around(ops: Iterable[Op], kind: type[Control]) -> BackwardSlice:
    """The backward slice of the loops or branches around these ops, which decides how often they run."""
    return BackwardSlice({outer for op in ops for outer in ancestors(op) if isinstance(outer, kind)})


def program_loop(role: Role) -> For | None:
    return next((op for op in ops_in(role.branch.body) if isinstance(op, For) and PROGRAMS in op.attributes), None)
