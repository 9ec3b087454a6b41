"""Loads and stores through tensor maps. Coordinates go innermost first: along the contiguous axis, across it, then
any that stand for an offset."""

from collections.abc import Sequence

from mlir import ir

from tilec.analysis.shared_memory import store_box
from tilec.backend.lowering.context import Buffer, Context, lowers
from tilec.backend.lowering.emitter import Index, i32_attribute, parsed, segments
from tilec.backend.lowering.mbarriers import CLUSTER_POINTER
from tilec.backend.lowering.packing import register_type
from tilec.backend.lowering.rings import PAIR, RingState
from tilec.backend.lowering.shared import SharedTile
from tilec.ir.gpu_ops import ProxyFence, TmaLoad, TmaStore, TmaStoreWait
from tilec.ir.hardware import storage_of, view_of
from tilec.ir.traverse import constant_of
from tilec.ir.types import element_name, layout_of, named, shared_layout_of
from tilec.launch_plan import TensorMapPlan
from tilec.layout.registers import Point, RegisterLayout
from tilec.layout.shared import CHUNK_BYTES, LONGEST_BOX, SWIZZLE_ROWS, SharedLayout


def _box_rows(op: TmaLoad) -> int:
    """As many as one instruction takes; for multicast, few enough that each block has half of the boxes to load."""
    layout = shared_layout_of(op.buffer)
    if layout.is_vector:
        return 1
    fitting = [rows for rows in range(SWIZZLE_ROWS, LONGEST_BOX + 1, SWIZZLE_ROWS) if layout.rows % rows == 0]
    if constant_of(op.is_shared) != 0:
        fitting = [rows for rows in fitting if layout.bytes // (rows * layout.swizzle_bytes) % PAIR == 0] or fitting
    return fitting[-1]


def plan_tensor_map(module: ir.Module, op: TmaLoad | TmaStore) -> TensorMapPlan:
    view = view_of(module, op)
    if isinstance(op, TmaLoad):
        layout, rows = shared_layout_of(op.buffer), _box_rows(op)
    else:
        layout = store_box(module, op)
        rows = layout.rows
    box = [layout.panel_width, rows] + [1] * (len(view.extents) - 2)
    swizzle = 0 if layout.swizzle_bytes == CHUNK_BYTES else layout.swizzle_bytes
    summed = element_name(op.value) if isinstance(op, TmaStore) and op.adds else ""
    return TensorMapPlan(view.address, layout.element_bytes, view.extents, view.strides, box, swizzle, summed)


def _shifted(lower: Context, coordinates: Sequence[ir.Value], along: Index, across: Index) -> list[ir.Value]:
    emit, (first, second, *rest) = lower.emit, coordinates
    return [emit.value(emit.add(first, along)), emit.value(emit.add(second, across)), *rest]


@lowers(TmaLoad)
def _tma_load(lower: Context, op: TmaLoad) -> None:
    emit = lower.emit
    buffer: Buffer = lower[op.buffer]
    ring: RingState = lower[storage_of(op.buffer).result]
    is_shared, coordinates = lower.scalar(op.is_shared), list(map(lower.scalar, op.coordinates))
    layout: SharedLayout = buffer.layout
    rows, full = _box_rows(op), ring.full(buffer.slot)
    per_panel = layout.rows // rows
    count = layout.bytes // layout.panel_bytes * per_panel

    def load(box: Index, multicast_mask: Sequence[ir.Value] = ()) -> None:
        target = lower.shared_address(emit.add(buffer.offset, emit.mul(box, rows * layout.swizzle_bytes)))
        along, across = emit.mul(emit.div(box, per_panel), layout.panel_width), emit.mul(emit.rem(box, per_panel), rows)
        pointer = emit.pure("llvm.inttoptr", [target], named(CLUSTER_POINTER))
        at = _shifted(lower, coordinates, along, across)
        operands = [pointer, lower.tensor_maps[op.map], *at, full.pointer, *multicast_mask]
        # Buffer, map, coordinates, mbarrier, im2col offsets, multicast mask, cache hint and predicate.
        sizes = segments(1, 1, len(at), 1, 0, len(multicast_mask), 0, 0)
        emit.op("nvvm.cp.async.bulk.tensor.shared.cluster.global", operands, operandSegmentSizes=sizes)

    ring.expected_bytes += layout.bytes
    with emit.when(lower.leads()):
        if ring.has_copies:
            full.expect(layout.bytes)
        may_share = emit.number(is_shared) != 0 and count % PAIR == 0
        if may_share:
            first = emit.mul(lower.special("cluster.ctarank"), count // PAIR)
            with emit.when(is_shared):
                for box in range(count // PAIR):
                    load(emit.add(first, box), [emit.constant(2**PAIR - 1, emit.i16)])
        with emit.when(emit.arith("xori", is_shared, 1) if may_share else True):
            for box in range(count):
                load(box)


@lowers(TmaStore)
def _tma_store(lower: Context, op: TmaStore) -> None:
    emit, tile, layout = lower.emit, lower[op.value], layout_of(op.value)
    coordinates = list(map(lower.scalar, op.coordinates))
    box, buffers = store_box(lower.module, op), op.buffers
    in_box = RegisterLayout(box.shape, [digit.mode for digit in layout.digits if digit.is_lane])
    corners = [point for point in layout.values if point[0] % box.shape[0] == 0 == point[1] % box.shape[1]]
    origin = lower.warp_origin(layout)
    mine = emit.add(lower.allocation(op), emit.mul(lower.team.warp, buffers * box.bytes))
    with emit.when(lower.owns(op.value)):
        for index, (top, left) in enumerate(corners):
            if index == 0 or index >= buffers:
                with emit.when(lower.elected()):
                    await_staging_reads(lower, pending=buffers - 1 if index else 0)
                lower.sync_warp()
            offset = emit.add(mine, index % buffers * box.bytes)
            elements: dict[Point, ir.Value] = {
                (row, column): tile[top + row, left + column] for row, column in in_box.values
            }
            SharedTile(lower, offset, box.mapping, register_type(op.value)).write(in_box, elements.__getitem__)
            lower.fence_shared_proxy()
            lower.sync_warp()
            corner = [emit.add(origin[0], top), emit.add(origin[1], left)]
            at = _shifted(lower, coordinates, corner[box.contiguous_axis], corner[1 - box.contiguous_axis])
            with emit.when(lower.elected()):
                operands = [lower.tensor_maps[op.map], lower.shared(offset), *at]
                # Map, buffer, coordinates and cache hint; a plain store also has a predicate.
                if op.adds:
                    sizes, kind = segments(1, 1, len(at), 0), parsed("#nvvm.tma_redux_kind<add>")
                    emit.op("nvvm.cp.async.bulk.tensor.reduce", operands, operandSegmentSizes=sizes, redKind=kind)
                else:
                    sizes = segments(1, 1, len(at), 0, 0)
                    emit.op("nvvm.cp.async.bulk.tensor.global.shared.cta", operands, operandSegmentSizes=sizes)
                emit.op("nvvm.cp.async.bulk.commit.group")


@lowers(TmaStoreWait)
def _tma_store_wait(lower: Context, op: TmaStoreWait) -> None:
    lower.emit.op("nvvm.cp.async.bulk.wait_group", group=i32_attribute(0))


@lowers(ProxyFence)
def _proxy_fence(lower: Context, op: ProxyFence) -> None:
    if op.shared:
        lower.fence_shared_proxy()
    else:
        lower.emit.op("nvvm.fence.proxy", kind=parsed("#nvvm.proxy_kind<async.global>"))


def await_staging_reads(lower: Context, pending: int = 0) -> None:
    """Waits until all but the last `pending` TMA stores have read their staging buffers.

    It must come before a buffer is written again, and before the block exits, since another block then gets its memory.
    """
    lower.emit.op("nvvm.cp.async.bulk.wait_group", group=i32_attribute(pending), read=parsed("unit"))
