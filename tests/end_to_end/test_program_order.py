"""A persistent kernel runs each program once, and gives its blocks equal work."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper
from tilec.runtime.launch import launchers


@tilec.jit
def triangle(x, out, tickets, AXIS: tl.constexpr, RISES: tl.constexpr):
    i, total = tl.arange(0, 16), tl.zeros((16, 16), tl.float32)
    tile = tl.program_id(AXIS)
    for _ in range(0 if RISES else tile, tile + 1 if RISES else tl.num_programs(AXIS)):
        ones = tl.load(x + i[:, None] * 16 + i[None, :])
        total += tl.dot(ones, ones)
    program = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    tl.atomic_add(out + program, tl.max(total) / 16, sem="relaxed")
    if tickets is not None:
        tl.store(tickets + 1 + program, tl.atomic_add(tickets, 1, sem="relaxed"))


@on_hopper
@pytest.mark.parametrize("rises", [True, False])
@pytest.mark.parametrize(("grid", "axis"), [((17, 3, 1), 0), ((2, 16, 2), 1), ((3, 5, 2), 0), ((3, 2, 4), 2)])
def test_each_program_runs_once(backend, grid, axis, rises):
    out = np.zeros(grid, np.float32)
    triangle[grid](np.ones((16, 16), np.float16), out, None, axis, rises, persistent=True, num_warps=1)
    tile = np.indices(grid)[axis]
    assert_equal(out, tile + 1 if rises else grid[axis] - tile)


@pytest.mark.parametrize("backend", ["sim-sm_90a"], indirect=True)
@pytest.mark.parametrize("rises", [True, False])
def test_blocks_finish_together(backend, monkeypatch, rises):
    monkeypatch.setattr(launchers, "_SIMULATED_CLUSTERS", blocks := 13)
    trips, tickets = np.zeros((16, 4), np.float32), np.zeros(65, np.int32)
    triangle[16, 4](np.ones((16, 16), np.float16), trips, tickets, 0, rises, persistent=True, num_warps=1)
    # The simulator runs one block after another.
    ends = np.cumsum([len(range(block, trips.size, blocks)) for block in range(blocks - 1)])
    work = [part.sum() for part in np.split(trips.ravel()[np.argsort(tickets[1:])], ends)]
    assert max(work) <= 1.1 * np.mean(work), work
