"""Instructions in which the lanes of a warp exchange data: shuffles, votes, reductions, ldmatrix and stmatrix."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.hardware.addresses import SHARED
from tilec.emulator.simulator.instructions import address_spaces
from tilec.emulator.simulator.instructions.loads_and_stores import gather_rows
from tilec.emulator.simulator.op import Op, Rule
from tilec.emulator.simulator.program import Registers
from tilec.emulator.simulator.values import I1, I16, I32, RAW, Array, Fault, Lanes, Slot, Unsupported, Value, unsigned
from tilec.emulator.simulator.warp_batch import EVERYBODY, WarpBatch

_LANES = np.arange(32)


def check_members(batch: WarpBatch, mask: Lanes, instruction: str) -> None:
    """Every lane that a member mask names must be here, and every lane that is here must be named."""
    if batch.active is EVERYBODY and not mask.ndim and mask == -1:
        return
    active = batch.spread(batch.active)
    present = (active.reshape(-1, 32) << _LANES).sum(axis=1).repeat(32)
    named = unsigned(mask).astype(np.int64)
    wrong = active & ((named & ~present != 0) | (named >> batch.lane_ids & 1 == 0))
    if wrong.any():
        lane = int(wrong.argmax())
        message = (
            f"{instruction} names lanes {batch.spread(named)[lane]:#010x}, but lanes {present[lane]:#010x} are here"
        )
        raise Fault(message, int(batch.lane_warps[lane]))


def _shuffle_sources(kind: str, size: int, operand: Lanes, control: Lanes) -> tuple[Array, Array]:
    """The position that each lane reads from, and whether its source was in range."""
    position = np.arange(size)
    lane, operand, segment = position & 31, operand & 31, control >> 8 & 31
    first = lane & segment
    bound = first | control & 31 & ~segment
    source = {"up": lane - operand, "down": lane + operand, "bfly": lane ^ operand, "idx": first | operand & ~segment}[
        kind
    ]
    in_range = source >= bound if kind == "up" else source <= bound
    return position - lane + np.where(in_range, source, lane), in_range


_uniform_shuffle_sources = functools.lru_cache(maxsize=1024)(_shuffle_sources)


def shuffle(b: Builder, kind: str, mask: Slot, value: Slot, operand: Slot, control: Slot) -> Value:
    """Returns the value, and whether the source lane was in range."""
    result, in_range = b.register(b.dtypes[value]), b.register(I1)

    def step(batch: WarpBatch, r: Registers) -> None:
        check_members(batch, r[mask], "shfl.sync")
        find = _shuffle_sources if r[operand].ndim or r[control].ndim else _uniform_shuffle_sources
        sources, r[in_range] = find(kind, batch.size, r[operand], r[control])
        r[result] = r[value][sources] if r[value].ndim else r[value]

    b.emit(step)
    return result, in_range


# Each takes, for every lane, the 32 values of its warp and which of them belong to its members.
_ACROSS_MEMBERS: dict[str, Callable[[Array, Array], Lanes]] = {
    "any": lambda x, member: (x & member).any(axis=1),
    "all": lambda x, member: (x | ~member).all(axis=1),
    "uni": lambda x, member: (x | ~member).all(axis=1) | ~(x & member).any(axis=1),
    "ballot": lambda x, member: ((x & member) << _LANES).sum(axis=1),
    "add": lambda x, member: x.sum(axis=1, where=member),
    "and": lambda x, member: np.bitwise_and.reduce(x, axis=1, where=member),
    "or": lambda x, member: np.bitwise_or.reduce(x, axis=1, where=member),
    "xor": lambda x, member: np.bitwise_xor.reduce(x, axis=1, where=member),
    "max": lambda x, member: x.max(axis=1, where=member, initial=-(2**31)),
    "min": lambda x, member: x.min(axis=1, where=member, initial=2**31 - 1),
    "umax": lambda x, member: unsigned(x).max(axis=1, where=member, initial=0),
    "umin": lambda x, member: unsigned(x).min(axis=1, where=member, initial=2**32 - 1),
}


def reduce_across_lanes(b: Builder, instruction: str, kind: str, mask: Slot, value: Slot) -> Slot:
    """`vote.sync` and `redux.sync`."""
    if kind not in _ACROSS_MEMBERS:
        raise Unsupported(f"{instruction}.{kind}")
    dtype = I1 if kind in ("any", "all", "uni") else I32
    result, combine = b.register(dtype), _ACROSS_MEMBERS[kind]

    def step(batch: WarpBatch, r: Registers) -> None:
        check_members(batch, r[mask], instruction)
        values = batch.spread(r[value]).reshape(-1, 32)
        if r[mask].ndim:
            r[result] = combine(values.repeat(32, axis=0), r[mask][:, None] >> _LANES & 1 != 0).astype(dtype)
        else:
            r[result] = combine(values, r[mask] >> _LANES & 1 != 0).astype(dtype).repeat(32)

    b.emit(step)
    return result


def elect(b: Builder, mask: Slot) -> Slot:
    result = b.register(I1)

    def step(batch: WarpBatch, r: Registers) -> None:
        check_members(batch, r[mask], "elect.sync")
        r[result] = 1 << batch.lane_ids == unsigned(r[mask] & -r[mask])

    b.emit(step)
    return result


def _row_lanes(batch: WarpBatch, instruction: str, matrices: int) -> Array:
    """The lanes that supply a row's address: eight for each matrix."""
    batch.whole_warps(instruction)
    return np.asarray((batch.lane_ids < 8 * matrices) & batch.active).nonzero()[0]


def load_matrices(b: Builder, address: Slot, count: int, *, transpose: bool) -> Value:
    """`ldmatrix`: of each 8 x 8 matrix, lane `4 * i + j` gets row `i`, columns `2 * j` and `2 * j + 1`."""
    results = b.registers([I32] * count)

    def step(batch: WarpBatch, r: Registers) -> None:
        lanes = _row_lanes(batch, "ldmatrix", count)
        addresses = batch.spread(r[address])[lanes]
        address_spaces.count_traffic(batch, SHARED, lanes, addresses, 16)
        matrices = batch.block.shared.read(addresses, 16, batch.access(lanes)).view(I16).reshape(-1, count, 8, 8)
        registers = np.ascontiguousarray(matrices.transpose((1, 0, 3, 2) if transpose else (1, 0, 2, 3)))
        active = batch.select()
        for result, values in zip(results, registers.view(I32).reshape(count, -1)):
            r[result] = batch.scatter(active, values)

    b.emit(step)
    return results


def store_matrices(b: Builder, address: Slot, sources: Value, *, transpose: bool) -> None:
    def step(batch: WarpBatch, r: Registers) -> None:
        lanes = _row_lanes(batch, "stmatrix", len(sources))
        addresses = batch.spread(r[address])[lanes]
        address_spaces.count_traffic(batch, SHARED, lanes, addresses, 16)
        by_lane = gather_rows(batch, r, sources, I32)[batch.select()].reshape(-1, 32, len(sources))
        matrices = np.ascontiguousarray(by_lane.transpose(0, 2, 1)).view(I16).reshape(-1, 8, 8)
        rows = np.ascontiguousarray(matrices.transpose(0, 2, 1) if transpose else matrices)
        batch.block.shared.write(addresses, rows.view(RAW[16]).reshape(-1), batch.access(lanes))

    b.emit(step)


def _is_transposed(op: Op) -> bool:
    if op.keyword("eltType") != "b16":
        raise Unsupported(f"{op.raw.name} of {op.keyword('eltType')} elements")
    return op.keyword("layout") == "col"


RULES: dict[str, Rule] = {
    "nvvm.shfl.sync": lambda b, op: shuffle(b, op.keyword("kind"), *op.slots)[: len(op.type.leaves)],
    "nvvm.vote.sync": lambda b, op: (reduce_across_lanes(b, "vote.sync", op.keyword("kind"), *op.slots),),
    "nvvm.redux.sync": lambda b, op: (reduce_across_lanes(b, "redux.sync", op.keyword("kind"), *op.slots[::-1]),),
    "nvvm.elect.sync": lambda b, op: (elect(b, op.slots[0] if op.slots else b.integer(-1, I32)),),
    "nvvm.ldmatrix": lambda b, op: load_matrices(b, op.slots[0], op.get("num"), transpose=_is_transposed(op)),
    "nvvm.stmatrix": lambda b, op: store_matrices(b, op.slots[0], tuple(op.slots[1:]), transpose=_is_transposed(op)),
}
