"""The kernel's entry point: its parameters, its prologue, the roles of its warps, and the plan for launching it."""

import json
import re

from mlir import ir
from mlir.dialects import nvvm
from mlir.passmanager import PassManager

from tilec.backend.lowering import inline_ptx, memory, mma, program, reductions, shapes  # noqa: F401 - for their rules
from tilec.backend.lowering.baton import relay
from tilec.backend.lowering.context import Context, Team, lowers
from tilec.backend.lowering.control import lower_block
from tilec.backend.lowering.mbarriers import Mbarrier
from tilec.backend.lowering.packing import register_type, width_of
from tilec.backend.lowering.rings import PAIR, Ring, outlast_partner
from tilec.backend.lowering.tma import keep_staging_until_read, plan_tensor_map
from tilec.errors import CompilationError
from tilec.ir import hardware
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import CONSUMER, PRODUCER, role_named
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of, recorded
from tilec.ir.traverse import body_of, ops_in, values_in, walk
from tilec.ir.types import is_tile, size_of
from tilec.launch_plan import LaunchPlan
from tilec.passes.analysis.interface import interface_of
from tilec.passes.registry import tile_pass
from tilec.target import REGISTERS_PER_BLOCK, WARP_SIZE, WARPGROUP_WARPS, require_parameters_fit

_TENSOR_MAP = "!llvm.ptr {llvm.byval = !llvm.array<128 x i8>, llvm.align = 128 : i64, nvvm.grid_constant}"
_TENSOR_MAP_BYTES = 128
_SHARED_MEMORY = (
    "llvm.mlir.global external @smem() {addr_space = 3 : i32, alignment = 1024 : i64} : !llvm.array<0 x i8>"
)
_PRODUCER_THREADS = WARPGROUP_WARPS * WARP_SIZE
_CONSUMER_BARRIER, _PRODUCER_BARRIER = 1, 3
_MOST_REGISTERS = 248
_RESERVED = re.compile(r"smem|vprintf|WARP_SZ|text_\d+|_.*|\d.*")


@tile_pass
def lower_to_nvvm(module: ir.Module) -> None:
    """Replace the kernel by what one thread does, in NVVM."""
    kernel = kernel_of(module)
    if hardware.SHARED_BYTES not in module.operation.attributes:
        message = "lower-to-nvvm needs IR that has been through assign-layouts and allocate-shared"
        raise CompilationError(message, source_location(kernel))
    copies = {attribute(op, "map"): op for op in walk(kernel, "tile.tma_load", "tile.tma_store")}
    plan = _plan(module, kernel, list(copies.values()))
    arguments = list(body_of(kernel).arguments)
    added = [_TENSOR_MAP_BYTES] * len(plan.tensor_maps) + [4] * 3 * plan.persistent
    require_parameters_fit([*(width_of(argument.type) for argument in arguments), *added])
    set_attribute(module.operation, hardware.INTERFACE, json.dumps(interface_of(module)))
    with kernel.location:
        function = _declare(module, plan, arguments, is_specialized=role_named(kernel, PRODUCER) is not None)
        entry = body_of(function)
        lower = Context(module, entry, plan.threads)
        parameters = list(entry.arguments)
        for argument, parameter in zip(arguments, parameters, strict=False):
            lower.define(argument, [parameter])
        lower.tensor_maps = dict(zip(copies, parameters[len(arguments) :], strict=False))
        lower.grid = parameters[len(arguments) + len(copies) :]
        _prologue(lower, kernel, plan)
        lower_block(lower, body_of(kernel))
        if walk(kernel, "tile.tma_store") and not role_named(kernel, CONSUMER):
            keep_staging_until_read(lower)
        lower.emit.op("llvm.return")
    declarations = ir.Module.parse("\n".join([_SHARED_MEMORY, *lower.declarations.values()]))
    for op in ops_in(module.body)[:-1]:
        op.erase()
    for op in ops_in(declarations.body):
        op.clone(ir.InsertionPoint(function))
    set_attribute(module.operation, "tile.launch", plan.to_json())
    cleanup = PassManager.parse("builtin.module(cse)")
    cleanup.enable_verifier(False)
    cleanup.run(module.operation)


def _plan(module: ir.Module, kernel: ir.Operation, copies: list[ir.Operation]) -> LaunchPlan:
    name = re.sub(r"\W", "_", attribute(kernel, "sym_name"), flags=re.ASCII)
    consumer, blocks = role_named(kernel, CONSUMER), hardware.blocks_per_program(module)
    threads = options_of(module).num_warps * WARP_SIZE
    return LaunchPlan(
        name=f"kernel_{name}" if _RESERVED.fullmatch(name) else name,
        threads=threads * attribute(consumer, hardware.COPIES, 1) + _PRODUCER_THREADS if consumer else threads,
        shared_bytes=attribute(module.operation, hardware.SHARED_BYTES),
        cluster=PAIR if attribute(module.operation, hardware.MULTICAST, False) else blocks,
        blocks_per_program=blocks,
        persistent=attribute(module.operation, hardware.PERSISTENT, False),
        grid_rank=attribute(module.operation, hardware.GRID_RANK, 3),
        tensor_maps=[plan_tensor_map(module, op) for op in copies],
        not_negative=recorded(module, hardware.NOT_NEGATIVE),
    )


def _declare(module: ir.Module, plan: LaunchPlan, arguments: list[ir.Value], is_specialized: bool) -> ir.Operation:
    types = [str(register_type(argument)) for argument in arguments]
    types += [_TENSOR_MAP] * len(plan.tensor_maps) + ["i32"] * 3 * plan.persistent
    attributes = ["nvvm.kernel", f"nvvm.reqntid = array<i32: {plan.threads}>"]
    if resident := 1 if is_specialized else attribute(module.operation, hardware.RESIDENT_BLOCKS, 0):
        attributes.append(f"nvvm.minctasm = {resident} : i32")
    if plan.cluster > 1:
        attributes.append(f"nvvm.cluster_dim = array<i32: {plan.cluster}, 1, 1>")
    parameters = ", ".join(f"%p{index}: {type_}" for index, type_ in enumerate(types))
    parsed = ir.Module.parse(
        f"llvm.func @{plan.name}({parameters}) attributes {{{', '.join(attributes)}}} {{ llvm.return }}"
    )
    model = ops_in(parsed.body)[0]
    # Made anew, so that it carries the kernel's location and not that of the text above.
    function = ir.Operation.create(
        "llvm.func", attributes=dict(model.attributes.items()), regions=1, ip=ir.InsertionPoint(module.body)
    )
    function.regions[0].blocks.append(*(argument.type for argument in body_of(model).arguments))
    return function


def _prologue(lower: Context, kernel: ir.Operation, plan: LaunchPlan) -> None:
    emit = lower.emit
    rings = [Ring(lower, op) for op in walk(kernel, "tile.ring")]
    lower.values.update((ring.op.result, ring) for ring in rings)
    lower.phases = {op: emit.cell() for op in walk(kernel, "tile.reduce") if hardware.MBARRIERS in op.attributes}
    for cell in lower.phases.values():
        emit.store(cell, 0)
    if not lower.phases and not any(ring.has_mbarriers for ring in rings):
        return
    with emit.when(emit.compare("eq", lower.special("tid.x"), 0)):
        for tensor_map in lower.tensor_maps.values():
            emit.ptx("prefetch.tensormap [$0];", ["l"], [tensor_map])
        for ring in rings:
            if ring.has_mbarriers:
                ring.initialize()
        for op in lower.phases:
            Mbarrier(lower, attribute(op, hardware.MBARRIERS)).initialize(1)
        emit.build(nvvm.fence_mbarrier_init)
    if plan.cluster > 1:
        emit.build(nvvm.cluster_arrive_relaxed)
        meetings = [op for op in walk(kernel) if op in lower.phases or op.name == "tile.barrier"]
        lower.first_meeting = [op for op in meetings[:1] if op in lower.phases and op.block == body_of(kernel)]
        if not lower.first_meeting:
            emit.build(nvvm.cluster_wait)
    else:
        lower.sync()


def _registers(threads: int, producer_needs: int) -> tuple[int, int] | None:
    """For the producer's threads and the consumers', unless every thread can have all that it may."""
    each = REGISTERS_PER_BLOCK // threads // 8 * 8
    if each >= _MOST_REGISTERS:
        return None
    spare = (each - min(producer_needs, each)) * _PRODUCER_THREADS // (threads - _PRODUCER_THREADS) // 8 * 8
    return (producer_needs, each + spare) if spare else None


def _scalar_producer_registers(consumer: ir.Operation) -> int:
    """As many as the consumers can spare."""
    warps = attribute(consumer, hardware.WARPS)
    if warps * attribute(consumer, hardware.COPIES, 1) > 8:
        return 32
    dots = walk(consumer, "tile.mma")
    accumulators = sum(size_of(dot.result) for dot in dots) // (warps * WARP_SIZE)
    are_carried = all(isinstance(dot.operands[2], ir.BlockArgument) for dot in dots)
    return 56 if accumulators <= 128 and are_carried else 40


@lowers("scf.execute_region")
def _roles(lower: Context, op: ir.Operation) -> None:
    """Both roles at once, as the arms of one branch: ptxas only gives arms their own registers so."""
    if attribute(op, hardware.ROLE) != CONSUMER:
        return
    emit, block = lower.emit, lower.team
    producer = role_named(op.parent.operation, PRODUCER)
    assert producer is not None
    warps, copies = attribute(op, hardware.WARPS), attribute(op, hardware.COPIES, 1)
    has_tiles = any(map(is_tile, values_in(producer)))
    registers = _registers(block.threads, 72 if has_tiles else _scalar_producer_registers(op))
    branch = emit.op("scf.if", [emit.compare("uge", block.warp, warps * copies)], regions=2)
    with emit.inside(branch, 0):
        if registers:
            emit.build(nvvm.setmaxregister, registers[0], nvvm.SetMaxRegisterAction.decrease)
        thread, warp = (
            emit.arith("subi", block.thread, warps * copies * WARP_SIZE),
            emit.arith("subi", block.warp, warps * copies),
        )
        lower.team = Team(thread, warp, _PRODUCER_THREADS, emit.depth, _PRODUCER_BARRIER)
        with emit.when(has_tiles or lower.leads()):
            lower.team = Team(
                thread, warp, _PRODUCER_THREADS, emit.depth, _PRODUCER_BARRIER, is_one_thread=not has_tiles
            )
            lower_block(lower, body_of(producer))
            outlast_partner(lower)
        if has_tiles:
            emit.build(nvvm.cp_async_commit_group)
            emit.build(nvvm.cp_async_wait_group, 0)
        emit.op("scf.yield")
    with emit.inside(branch, 1):
        if registers:
            emit.build(nvvm.setmaxregister, registers[1], nvvm.SetMaxRegisterAction.increase)
        copy = emit.div(block.warp, warps) if copies > 1 else 0
        thread, warp = emit.rem(block.thread, warps * WARP_SIZE), emit.rem(block.warp, warps)
        lower.team = Team(thread, warp, warps * WARP_SIZE, emit.depth, emit.add(copy, _CONSUMER_BARRIER), copy)
        with relay(lower, op):
            lower_block(lower, body_of(op))
        if walk(op, "tile.tma_store"):
            keep_staging_until_read(lower)
        emit.op("scf.yield")
    lower.team = block
