"""The `%tid`, `%ctaid` and other special registers."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from tilec.emulator.residency import MULTIPROCESSORS
from tilec.emulator.simulator.block import Block
from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.instructions.numerics import Function
from tilec.emulator.simulator.op import Rule
from tilec.emulator.simulator.program import Registers
from tilec.emulator.simulator.values import I32, I64, Slot, wrapped
from tilec.emulator.simulator.warp_batch import WarpBatch

_OF_THREAD: dict[str, Function] = {
    "tid.x": lambda thread: thread,
    "laneid": lambda thread: thread & 31,
    "warpid": lambda thread: thread >> 5,
    "lanemask.eq": lambda thread: 1 << (thread & 31),
    "lanemask.lt": lambda thread: (1 << (thread & 31)) - 1,
    "lanemask.le": lambda thread: (2 << (thread & 31)) - 1,
    "lanemask.gt": lambda thread: -2 << (thread & 31),
    "lanemask.ge": lambda thread: -1 << (thread & 31),
}


def _along(axis: int, name: str) -> dict[str, Callable[[Block], int]]:
    return {
        f"ctaid.{name}": lambda block: block.index[axis],
        f"nctaid.{name}": lambda block: block.launch.grid[axis],
        f"ntid.{name}": lambda block: 1 if axis else block.launch.program.threads,
        f"clusterid.{name}": lambda block: block.cluster.index[axis],
        f"nclusterid.{name}": lambda block: block.launch.grid[axis] // block.launch.program.cluster[axis],
        f"cluster.ctaid.{name}": lambda block: block.place[axis],
        f"cluster.nctaid.{name}": lambda block: block.launch.program.cluster[axis],
    }


_OF_BLOCK: dict[str, Callable[[Block], int]] = {
    **_along(0, "x"),
    **_along(1, "y"),
    **_along(2, "z"),
    "tid.y": lambda block: 0,
    "tid.z": lambda block: 0,
    "warpsize": lambda block: 32,
    "cluster.ctarank": lambda block: block.rank,
    "cluster.nctarank": lambda block: math.prod(block.launch.program.cluster),
    "smid": lambda block: block.index[0] % MULTIPROCESSORS,
    "nsmid": lambda block: MULTIPROCESSORS,
    "dynamic.smem.size": lambda block: block.launch.shared_bytes,
    "clock": lambda block: time.monotonic_ns(),
    "clock64": lambda block: time.monotonic_ns(),
    "globaltimer": lambda block: time.time_ns(),
}
NAMES = (*_OF_THREAD, *_OF_BLOCK)


def read_special_register(b: Builder, name: str) -> Slot:
    if name in _OF_THREAD:
        return b.pure(_OF_THREAD[name], I32, b.program.thread_index)
    dtype = I64 if name in ("clock64", "globaltimer") else I32
    result, read = b.register(dtype), _OF_BLOCK[name]

    def step(batch: WarpBatch, r: Registers) -> None:
        r[result] = wrapped(read(batch.block), dtype)
        batch.strand.saw(r[result])  # A loop may wait for a clock.

    b.emit(step)
    return result


def _rule(name: str) -> Rule:
    return lambda b, op: (read_special_register(b, name),)


RULES: dict[str, Rule] = {f"nvvm.read.ptx.sreg.{name}": _rule(name) for name in NAMES}
