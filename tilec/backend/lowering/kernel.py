"""The kernel's entry point: its parameters, its prologue, and the plan for launching it."""

import dataclasses
import itertools
import re

from mlir import ir
from mlir.passmanager import PassManager

from tilec.analysis.interface import interface_of
from tilec.analysis.shared_memory import CLUSTER_BUFFERS, MBARRIER_BYTES
from tilec.backend.lowering import atomics, inline_ptx, memory, mma, program, shapes  # noqa: F401 - for their rules
from tilec.backend.lowering.context import Context
from tilec.backend.lowering.control import lower_block
from tilec.backend.lowering.mbarriers import Mbarrier
from tilec.backend.lowering.packing import register_type, width_of
from tilec.backend.lowering.probes import end_track, start_track
from tilec.backend.lowering.reductions import cluster_arrivals
from tilec.backend.lowering.rings import PAIR, RingState
from tilec.backend.lowering.roles import PRODUCER_THREADS, roles_of
from tilec.backend.lowering.tma import await_staging_reads, plan_tensor_map
from tilec.ir import hardware
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.gpu_ops import Ring, TmaLoad, TmaStore
from tilec.ir.module import kernel_of, options_of, recorded
from tilec.ir.ops import Barrier, Reduce
from tilec.ir.rewrite import erase
from tilec.ir.traverse import body_of, ops_in, walk
from tilec.ir.upstream import Function
from tilec.launch_plan import LaunchPlan
from tilec.passes.registry import tile_pass
from tilec.targets import GRID_PARAMETERS, TENSOR_MAP_BYTES, WARP_SIZE, require_parameters_fit

_TENSOR_MAP = "!llvm.ptr {llvm.byval = !llvm.array<128 x i8>, llvm.align = 128 : i64, nvvm.grid_constant}"
_SHARED_MEMORY = (
    "llvm.mlir.global external @smem() {addr_space = 3 : i32, alignment = 1024 : i64} : !llvm.array<0 x i8>"
)
_RESERVED = re.compile(r"smem|vprintf|WARP_SZ|text_\d+|_.*|\d.*")


@tile_pass(needs=["widen-offsets", "insert-barriers"])
def lower_to_nvvm(module: ir.Module) -> None:
    """Replace the kernel by what one thread does, in NVVM."""
    kernel = kernel_of(module)
    copies = {op.map: op for op in walk(kernel, TmaLoad, TmaStore)}
    plan = _plan(module, kernel, list(copies.values()))
    arguments = list(kernel.body.arguments)
    added = [TENSOR_MAP_BYTES] * len(plan.tensor_maps) + [*GRID_PARAMETERS] * plan.persistent
    require_parameters_fit([*(width_of(argument.type) for argument in arguments), *added])
    set_attribute(module.operation, hardware.INTERFACE, list(map(list, interface_of(module))))
    with kernel.location:
        function = _declare(module, plan, arguments, is_specialized=bool(roles_of(kernel)))
        entry = body_of(function)
        lower = Context(module, entry, plan.threads)
        parameters = list(entry.arguments)
        for argument, parameter in zip(arguments, parameters, strict=False):
            lower.define(argument, [parameter])
        lower.tensor_maps = dict(zip(copies, parameters[len(arguments) :], strict=False))
        lower.grid = parameters[len(arguments) + len(copies) :]
        start_track(lower)
        _prologue(lower, kernel, plan)
        lower_block(lower, kernel.body)
        if walk(kernel, TmaStore) and "consumer" not in roles_of(kernel):
            await_staging_reads(lower)
        end_track(lower)
        lower.emit.op("llvm.return")
    declarations = ir.Module.parse("\n".join([_SHARED_MEMORY, *lower.declarations.values()]))
    for op in ops_in(module.body)[:-1]:
        erase(op)
    for op in ops_in(declarations.body):
        op.operation.clone(ir.InsertionPoint(function))
    set_attribute(module.operation, hardware.LAUNCH, dataclasses.asdict(plan))
    cleanup = PassManager.parse("builtin.module(cse)")
    cleanup.enable_verifier(False)
    cleanup.run(module.operation)


def _plan(module: ir.Module, kernel: Function, copies: list[TmaLoad | TmaStore]) -> LaunchPlan:
    name = re.sub(r"\W", "_", attribute(kernel, "sym_name"), flags=re.ASCII)
    roles, blocks = roles_of(kernel), hardware.blocks_per_program(module)
    threads = options_of(module).num_warps * WARP_SIZE * (roles["consumer"].copies if "consumer" in roles else 1)
    programs = hardware.programs_per_block(module)
    return LaunchPlan(
        name=f"kernel_{name}" if _RESERVED.fullmatch(name) else name,
        threads=threads + PRODUCER_THREADS if roles else threads * programs,
        shared_bytes=attribute(module.operation, hardware.SHARED_BYTES) * programs,
        cluster=PAIR if attribute(module.operation, hardware.MULTICAST, False) else blocks,
        blocks_per_program=blocks,
        persistent=attribute(module.operation, hardware.PERSISTENT, False),
        grid_rank=attribute(module.operation, hardware.GRID_RANK, 3),
        tensor_maps=[plan_tensor_map(module, op) for op in copies],
        not_negative=recorded(module, hardware.NOT_NEGATIVE),
        programs_per_block=programs,
        budget=attribute(module.operation, hardware.BUDGET, "fixed"),
        follows_grid=attribute(module.operation, hardware.FOLLOWS_GRID, False),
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


def _prologue(lower: Context, kernel: Function, plan: LaunchPlan) -> None:
    emit = lower.emit
    rings = [RingState(lower, op) for op in walk(kernel, Ring)]
    lower.values.update((ring.op.result, ring) for ring in rings)
    lower.exchanges = {op: emit.cell() for op in walk(kernel, Reduce) if hardware.MBARRIERS in op.attributes}
    for cell in lower.exchanges.values():
        emit.store(cell, 0)
    if not lower.exchanges and not any(ring.has_mbarriers for ring in rings):
        return
    with emit.when(emit.compare("eq", lower.special("tid.x"), 0)):
        for tensor_map in lower.tensor_maps.values():
            emit.ptx("prefetch.tensormap [$0];", ["l"], [tensor_map])
        for ring in rings:
            if ring.has_mbarriers:
                ring.initialize()
        for op, buffer in itertools.product(lower.exchanges, range(CLUSTER_BUFFERS)):
            Mbarrier(lower, attribute(op, hardware.MBARRIERS) + buffer * MBARRIER_BYTES).initialize(
                cluster_arrivals(lower, op)
            )
        emit.op("nvvm.fence.mbarrier.init")
    if plan.cluster > 1:
        emit.op("nvvm.cluster.arrive.relaxed")
        first = next(
            (op for op in walk(kernel, Reduce, Barrier) if op in lower.exchanges or isinstance(op, Barrier)), None
        )
        if isinstance(first, Reduce) and first.block == kernel.body:
            lower.awaits_cluster = first
        else:
            emit.op("nvvm.cluster.wait")
    else:
        lower.sync()
