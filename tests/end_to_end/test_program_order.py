"""Whatever their order, programs run once each, and the blocks get equal work."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper
from tilec.passes.schedule import start_longest_first
from tilec.runtime.launch import launchers


@tilec.jit
def triangle(x, out, tickets, AXIS: tl.constexpr, RISES: tl.constexpr, lengths=None):
    i, total = tl.arange(0, 16), tl.zeros((16, 16), tl.float32)
    tile = tl.program_id(AXIS)
    first, end = 0 if RISES else tile, tile + 1 if RISES else tl.num_programs(AXIS)
    if lengths is not None:
        first, end = 0, tl.load(lengths + tile)
    for _ in range(first, end):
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


def trips_in_order_of_start(grid, axis, rises, lengths=None):
    trips, tickets = np.zeros(grid, np.float32), np.zeros(1 + np.prod(grid), np.int32)
    triangle[grid](np.ones((16, 16), np.float16), trips, tickets, axis, rises, lengths, num_warps=1)
    tile = np.indices(grid)[axis]
    assert_equal(trips, lengths[tile] if lengths is not None else tile + 1 if rises else grid[axis] - tile)
    return trips.ravel()[np.argsort(tickets[1:])].tolist()


@on_hopper
@pytest.mark.parametrize(
    ("grid", "axis", "rises", "lengths"),
    [
        ((5, 3, 2), 0, True, None),
        ((5, 3, 2), 0, False, None),
        ((2, 4, 3), 1, True, None),
        ((3, 2, 4), 2, True, None),
        ((4, 3, 1), 0, True, np.int32([0, 1, 1, 3])),
        ((4, 1, 3), 0, True, np.int64([5, 2, 1, 0])),
    ],
)
def test_the_longest_programs_start_first(backend, grid, axis, rises, lengths):
    started = trips_in_order_of_start(grid, axis, rises, lengths)
    assert backend.startswith("cuda") or started == sorted(started, reverse=True)


@pytest.mark.parametrize("backend", ["sim-sm_90a"], indirect=True)
def test_earlier_heads_and_even_ends_keep_the_order_of_the_grid(backend, monkeypatch):
    assert trips_in_order_of_start((3, 2, 1), 0, False, np.int32([1, 2, 1])) == [1, 2, 1] * 2
    monkeypatch.setattr(start_longest_first, "_ROUNDS_IN_THE_BAND", 7 / 132)
    assert trips_in_order_of_start((3, 2, 2), 0, 1) == [1, 2, 3, 3, 3, 3, 2, 2, 2, 1, 1, 1]


@pytest.mark.parametrize("backend", ["sim-sm_90a"], indirect=True)
def test_no_length_is_read_before_the_assertion_that_guards_it(backend):
    @tilec.jit
    def guarded(x, lengths):
        tl.device_assert(tl.program_id(0) < 2, "the grid is too large")
        at, total = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :], tl.zeros((16, 16), tl.float32)
        for _ in range(tl.load(lengths + tl.program_id(0))):
            total += tl.dot(tl.load(at), tl.load(at))
        tl.store(at + 256, total, tl.program_id(0) == 0)

    with pytest.raises(tilec.Error, match="the grid is too large"):
        guarded[(3,)](np.ones(512, np.float16), np.int32([1, 2]), debug=True, num_warps=1)


@tilec.jit
def nested(x, lengths, members, tickets):
    at, total = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :], tl.zeros((16, 16), tl.float32)
    for member in range(members):
        for _ in range(tl.load(lengths + member * tl.num_programs(0) + tl.program_id(0))):
            total += tl.dot(tl.load(x + at), tl.load(x + at))
    tl.store(tickets + 1 + tl.atomic_add(tickets, 1, sem="relaxed"), tl.max(total) / 16)


@on_hopper
@pytest.mark.parametrize(("members", "trips"), [(2, [9, 7, 5]), (0, [0, 0, 0])])
def test_an_inner_length_is_read_only_if_the_outer_loop_runs(backend, members, trips):
    lengths, tickets = np.arange(1, 1 + max(3 * members, 1), dtype=np.int32), np.zeros(4, np.int32)
    nested[(3,)](np.ones((16, 16), np.float16), lengths, members, tickets, num_warps=1)
    started = tickets[1:].tolist()
    assert (sorted(started, reverse=True) if backend.startswith("cuda") else started) == trips
