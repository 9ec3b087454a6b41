"""Warp specialisation: the branch between the producer's warps and the consumers', and the registers that each gets."""

from mlir import ir

from tilec.analysis.strategy import COPYING_PRODUCER_REGISTERS, PRODUCER_REGISTERS, copies_matrices, handles_tiles
from tilec.backend.lowering.context import Context, Team, lowers
from tilec.backend.lowering.control import lower_block, lower_control
from tilec.backend.lowering.emitter import i32_attribute, parsed
from tilec.backend.lowering.ordering import ordering_barrier
from tilec.backend.lowering.rings import outlast_partner
from tilec.backend.lowering.tma import await_staging_reads
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import AnyMma, Role, TmaStore
from tilec.ir.hardware import CROWDED, role_entering
from tilec.ir.traverse import is_used, walk
from tilec.ir.types import size_of
from tilec.ir.upstream import If
from tilec.targets import REGISTERS_PER_BLOCK, WARP_SIZE, WARPGROUP_WARPS

PRODUCER_THREADS = WARPGROUP_WARPS * WARP_SIZE
_CONSUMER_BARRIER, _PRODUCER_BARRIER = 1, 3
_FEWEST_REGISTERS, _MOST_REGISTERS = 24, 248


def roles_of(kernel: Op) -> dict[str, Role]:
    """Those that have work to do. A branch that was empty may have been erased."""
    return {role.role: role for role in walk(kernel, Role) if is_used(role.result)}


def _registers(threads: int, producer_needs: int) -> tuple[int, int] | None:
    """For each of the producer's threads and of the consumers'. None if moving registers between them gains nothing."""
    each = REGISTERS_PER_BLOCK // threads // 8 * 8
    if each >= _MOST_REGISTERS:
        return None
    spare = (each - min(producer_needs, each)) * PRODUCER_THREADS // (threads - PRODUCER_THREADS) // 8 * 8
    return (producer_needs, each + spare) if spare else None


def _light_producer_registers(kernel: Op, warps: int, copies: int) -> int:
    """As many as the consumers can spare."""
    if warps * copies > 8:
        return 32
    roles = roles_of(kernel)
    if any(attribute(role, CROWDED, False) for role in roles.values()) and not handles_tiles(roles.get("producer")):
        return _FEWEST_REGISTERS
    dots = walk(kernel, AnyMma)
    accumulators = sum(size_of(dot.result) for dot in dots) // (warps * WARP_SIZE)
    are_carried = all(isinstance(dot.accumulator, ir.BlockArgument) for dot in dots)
    return 56 if accumulators <= 128 and are_carried else PRODUCER_REGISTERS


@lowers(Role)
def _role(lower: Context, op: Role) -> None:
    """`_specialize` tests the warp's index, for both roles at once."""


@lowers(If)
def _branch(lower: Context, op: If) -> None:
    if not (role := role_entering(op)):
        lower_control(lower, op)
    elif role.role == "consumer" or "consumer" not in roles_of(op.parent):
        _specialize(lower, op.parent)


def _set_registers(lower: Context, action: str, count: int) -> None:
    lower.emit.op("nvvm.setmaxregister", regCount=i32_attribute(count), action=parsed(f"#nvvm<action {action}>"))


def _specialize(lower: Context, kernel: Op) -> None:
    """The roles become the two arms of one branch, since only then does ptxas allocate their registers apart."""
    emit, block = lower.emit, lower.team
    producer, consumer = map(roles_of(kernel).get, ("producer", "consumer"))
    warps, copies = (consumer.warps, consumer.copies) if consumer else (lower.options.num_warps, 1)
    has_tiles = handles_tiles(producer)
    needs = (
        COPYING_PRODUCER_REGISTERS if copies_matrices(producer) else _light_producer_registers(kernel, warps, copies)
    )
    registers = _registers(block.threads, needs)
    branch = emit.op("scf.if", [emit.compare("uge", block.warp, warps * copies)], regions=2)
    with emit.inside(branch, 0):
        if registers:
            _set_registers(lower, "decrease", registers[0])
        thread = emit.arith("subi", block.thread, warps * copies * WARP_SIZE)
        warp = emit.arith("subi", block.warp, warps * copies)
        lower.team = Team(thread, warp, PRODUCER_THREADS, emit.depth, _PRODUCER_BARRIER)
        with emit.when(has_tiles or lower.leads()):
            lower.team = Team(thread, warp, PRODUCER_THREADS, emit.depth, _PRODUCER_BARRIER, 0, not has_tiles)
            if producer:
                lower_block(lower, producer.branch.body)
            outlast_partner(lower)
        if has_tiles:
            emit.op("nvvm.cp.async.commit.group")
            emit.op("nvvm.cp.async.wait.group", n=i32_attribute(0))
        emit.op("scf.yield")
    with emit.inside(branch, 1):
        if registers:
            _set_registers(lower, "increase", registers[1])
        copy = emit.div(block.warp, warps) if copies > 1 else 0
        thread, warp = emit.rem(block.thread, warps * WARP_SIZE), emit.rem(block.warp, warps)
        lower.team = Team(thread, warp, warps * WARP_SIZE, emit.depth, emit.add(copy, _CONSUMER_BARRIER), copy)
        if consumer:
            with ordering_barrier(lower, consumer.branch):
                lower_block(lower, consumer.branch.body)
            if walk(consumer.branch, TmaStore):
                await_staging_reads(lower)
        emit.op("scf.yield")
    lower.team = block
