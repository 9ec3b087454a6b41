"""`mma.sync` and `wgmma`. A wgmma computes at once, but its result is `InFlight` and its reads open until the wait."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.hardware.addresses import RANK_SHIFT
from tilec.emulator.simulator.hardware.clocks import WGMMA, agent
from tilec.emulator.simulator.hardware.shared_memory import Access, make_stamps
from tilec.emulator.simulator.instructions import fragments
from tilec.emulator.simulator.op import Op, Rule
from tilec.emulator.simulator.program import Blocked, Outcome, Registers
from tilec.emulator.simulator.values import (
    I1,
    I32,
    Array,
    DType,
    Fault,
    InFlight,
    Product,
    Slot,
    Unsupported,
    Value,
)
from tilec.emulator.simulator.warp_batch import WarpBatch


@dataclass(frozen=True)
class Multiply:
    """D = A x B + C for one shape and one set of element types."""

    m: int
    n: int
    k: int
    a: DType
    b: DType
    d: DType
    sign: int = 1
    transpose_a: bool = False
    transpose_b: bool = False
    saturate: bool = False

    def accumulate(self, products: Array, registers: Array, keep: Array | np.bool_ = np.True_) -> Array:
        """Adds [warp, M, N] products to [register, lane] accumulators, in the lanes that keep theirs."""
        total = fragments.accumulator_order(products)
        total = total.astype(np.int64) if self.d == I32 else total
        if keep.any():
            before = fragments.unpack_accumulators(registers, self.d)
            total = total + before if keep.all() else np.where(keep, total + before, total)
        if self.saturate:
            total = total.clip(-(2**31), 2**31 - 1)
        return fragments.pack_accumulators(total.astype(self.d, copy=False), registers.dtype)


def _stack(batch: WarpBatch, r: Registers, slots: Value) -> Array:
    return np.array([batch.spread(r[slot]) for slot in slots])


def _check_size(b: Builder, name: str, slots: Value, elements: int, dtype: DType) -> None:
    size = sum(b.dtypes[slot].itemsize for slot in slots)
    if size != elements * dtype.itemsize:
        raise Unsupported(f"a matrix multiply whose {name} has {size} bytes a thread, not {elements * dtype.itemsize}")


def mma(b: Builder, multiply: Multiply, a: Value, b_operand: Value, c: Value) -> Value:
    """`mma.sync.aligned` with A by rows and B by columns."""
    _check_size(b, "A", a, multiply.m * multiply.k // 32, multiply.a)
    _check_size(b, "B", b_operand, multiply.k * 8 // 32, multiply.b)
    _check_size(b, "C", c, multiply.m * 8 // 32, multiply.d)
    results = b.registers(b.dtypes[slot] for slot in c)

    def step(batch: WarpBatch, r: Registers) -> None:
        batch.whole_warps("mma.sync")
        left = fragments.matrix_a(_stack(batch, r, a), multiply.a, multiply.m)
        right = fragments.matrix_b(_stack(batch, r, b_operand), multiply.b)
        for result, values in zip(results, multiply.accumulate(left @ right, _stack(batch, r, c))):
            r[result] = values

    b.emit(step)
    return results


def _warpgroups(batch: WarpBatch, instruction: str) -> Array:
    """The active warps, for an instruction of whole warpgroups. Their other warps may be in other batches."""
    warps = batch.whole_warps(instruction)
    if (warps.max() - batch.block.first_warp) // 4 >= len(batch.block.warps) // 4:
        raise Fault(f"{instruction} needs a whole warpgroup of four warps", int(warps.max()))
    return warps


def _read_operand(
    batch: WarpBatch, warps: Array, descriptor: int, extent: int, dtype: DType, transposed: bool
) -> Array:
    """An operand from shared memory as [M or N, K], read by some warps of one warpgroup."""
    block, clocks = batch.block, batch.block.clocks
    epoch = clocks.current[agent(warps[:1], WGMMA)]
    stamps = make_stamps(agent(warps[:1] - (warps[0] - block.first_warp) % 4, WGMMA), epoch, 0, batch.pc)
    access = Access(stamps, warps[:1], np.array([-1]), clocks.known[warps].min(axis=0), async_proxy=True)
    chunks = fragments.descriptor_chunks(descriptor, extent, k_major=not transposed) + (block.rank << RANK_SHIFT)
    elements = fragments.widen(block.shared.read(chunks, 16, access), dtype)
    return elements.reshape(-1, extent).T if transposed else elements.reshape(extent, -1)


def _accumulator_registers(batch: WarpBatch, r: Registers, slots: Value) -> Array:
    """Stacks accumulators without reading them, in the program's sense: they may be in flight."""
    values = [r[slot] for slot in slots]
    if type(values[0]) is InFlight:
        product = values[0].product
        if all(type(x) is InFlight and x.product is product and x.row == row for row, x in enumerate(values)):
            return product.values[: len(slots)]
    return np.array([x.product.values[x.row] if type(x) is InFlight else batch.spread(x) for x in values])


def wgmma(
    b: Builder, multiply: Multiply, accumulators: Value, a: Value | Slot, descriptor_b: Slot, keep: Slot
) -> Value:
    """`a` is a descriptor or four registers. Where `keep` is false, the accumulators start from zero."""
    if multiply.m != 64 or multiply.n not in range(8, 257, 8) or multiply.k * multiply.a.itemsize != 32:
        raise Unsupported(f"wgmma of shape m{multiply.m}n{multiply.n}k{multiply.k} on {multiply.a}")
    if (multiply.transpose_a or multiply.transpose_b) and multiply.a.itemsize != 2:
        raise Unsupported(f"wgmma with a transposed operand of {multiply.a}: only 16-bit types transpose")
    _check_size(b, "accumulator", accumulators, multiply.n // 2, multiply.d)
    if isinstance(a, tuple):
        _check_size(b, "A", a, multiply.k // 2, multiply.a)
    results = b.registers(b.dtypes[slot] for slot in accumulators)

    def step(batch: WarpBatch, r: Registers) -> None:
        block, warps = batch.block, _warpgroups(batch, "wgmma")
        unfenced = set(warps.tolist()) - block.wgmma_fenced
        if unfenced and (isinstance(a, tuple) or type(r[accumulators[0]]) is not InFlight):
            raise Fault("wgmma takes registers that other instructions wrote, with no wgmma.fence since", min(unfenced))
        if isinstance(a, tuple):
            left = fragments.matrix_a(_stack(batch, r, a), multiply.a, 16)
        descriptors_a = [0] * len(warps) if isinstance(a, tuple) else batch.per_warp(r[a], "a matrix descriptor")
        descriptors = np.array([descriptors_a, batch.per_warp(r[descriptor_b], "a matrix descriptor")])
        products = np.zeros((len(batch.warps), 16, multiply.n), np.float32)
        groups = (warps - block.first_warp) // 4
        for group in set(groups.tolist()):
            members, theirs = warps[groups == group], descriptors[:, groups == group]
            if (theirs != theirs[:, :1]).any():
                raise Fault("a matrix descriptor differs between the warps of a warpgroup", int(members[0]))
            positions = batch.warps.searchsorted(members)
            if isinstance(a, tuple):
                rows = left[positions]
            else:
                whole = _read_operand(batch, members, int(theirs[0, 0]), 64, multiply.a, multiply.transpose_a)
                rows = whole.reshape(4, 16, -1)[(members - block.first_warp) % 4]
            right = _read_operand(batch, members, int(theirs[1, 0]), multiply.n, multiply.b, multiply.transpose_b)
            products[positions] = multiply.sign * rows @ right.T
        values = multiply.accumulate(products, _accumulator_registers(batch, r, accumulators), r[keep])
        product = Product(values, block.clocks.current[agent(batch.lane_warps, WGMMA)])
        for row, result in enumerate(results):
            r[result] = InFlight(product, row)

    b.emit(step)
    return results


def wgmma_fence(b: Builder) -> None:
    b.emit(lambda batch, r: batch.block.wgmma_fenced.update(_warpgroups(batch, "wgmma.fence").tolist()))


def wgmma_commit(b: Builder) -> None:
    b.emit(lambda batch, r: batch.block.clocks.commit(_warpgroups(batch, "wgmma.commit_group"), WGMMA))


def wgmma_wait(b: Builder, pending: int) -> None:
    def step(batch: WarpBatch, r: Registers) -> Outcome:
        block, clocks, warps = batch.block, batch.block.clocks, _warpgroups(batch, "wgmma.wait_group")
        clocks.wait(warps, WGMMA, pending)
        leaders, finished = warps - (warps - block.first_warp) % 4, clocks.finished[agent(warps, WGMMA)]
        # A wgmma is one operation of four warps, so it cannot end before the last of them has issued it.
        early = clocks.current[agent(leaders[:, None] + np.arange(4), WGMMA)].min(axis=1) <= finished
        if early.any():
            return Blocked(dict.fromkeys(warps[early].tolist(), "the rest of its warpgroup to issue the wgmma"))
        actors = agent(leaders, WGMMA)
        clocks.known[warps, :, actors] = np.maximum(clocks.known[warps, :, actors], finished[:, None])
        block.wgmma_fenced.difference_update(warps.tolist())
        return None

    b.emit(step)


def pass_through(b: Builder, sources: Value) -> Value:
    """Tied operands that inline PTX leaves alone. This is where a finished accumulator becomes readable.

    A wait that does not name the accumulator is not enough, since LLVM may move the readers above it.
    """
    results = b.registers(b.dtypes[slot] for slot in sources)
    for result, source in zip(results, sources):
        b.program.pointers.derive(result, (source,))

    def step(batch: WarpBatch, r: Registers) -> None:
        is_over: dict[Product, bool] = {}
        for result, source in zip(results, sources):
            value = r[source]
            if type(value) is InFlight:
                product = value.product
                if product not in is_over:
                    over = product.epochs <= batch.block.clocks.finished[agent(batch.lane_warps, WGMMA)]
                    is_over[product] = bool(over[batch.select()].all())
                value = product.values[value.row] if is_over[product] else value
            r[result] = value

    b.emit(step)
    return results


def _wgmma(b: Builder, op: Op) -> Value:
    accumulators, (descriptor_a,), (descriptor_b,) = op.operands
    m, n, k = map(int, re.findall(r"= (\d+)", op.text("shape")))
    multiply = Multiply(
        m,
        n,
        k,
        fragments.OPERAND_TYPES[op.keyword("typeA")],
        fragments.OPERAND_TYPES[op.keyword("typeB")],
        fragments.ACCUMULATOR_TYPES[op.keyword("typeD")],
        sign=1 if op.keyword("scaleA") == op.keyword("scaleB") else -1,
        transpose_a=op.keyword("layoutA") == "col",
        transpose_b=op.keyword("layoutB") == "row",
        saturate=op.keyword("satfinite") == "satfinite",
    )
    return wgmma(b, multiply, accumulators, descriptor_a, descriptor_b, b.integer(op.keyword("scaleD") == "one", I1))


RULES: dict[str, Rule] = {
    "nvvm.wgmma.mma_async": _wgmma,
    "nvvm.wgmma.fence.aligned": lambda b, op: wgmma_fence(b),
    "nvvm.wgmma.commit.group.sync.aligned": lambda b, op: wgmma_commit(b),
    "nvvm.wgmma.wait.group.sync.aligned": lambda b, op: wgmma_wait(b, op.get("group")),
}
