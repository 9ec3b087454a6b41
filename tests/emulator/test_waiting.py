"""Programs that wait for one another, or for the host, and programs that wait in vain."""

import threading
import tracemalloc

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.emulator import residency


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    monkeypatch.setenv("TILEC_DEADLOCK_SECONDS", "0")


@tilec.jit
def wait_for(flag):
    while tl.atomic_add(flag, 0, sem="acquire") == 0:  # helper
        pass


@tilec.jit
def spin(flags, scratch, HOW: tl.constexpr):
    """Waits until all four flags are set."""
    spins = 0
    if HOW == "cas":
        while tl.atomic_cas(flags, 1, 1) != 1:  # cas
            pass
    elif HOW == "volatile":
        while tl.load(flags, volatile=True) == 0:  # volatile
            pass
    elif HOW == "tile":
        while tl.min(tl.atomic_add(flags + tl.arange(0, 4), 0)) == 0:  # tile
            pass
    elif HOW == "helper":
        for i in range(4):
            wait_for(flags + i)
    elif HOW == "counter":
        while tl.atomic_add(flags, 0) == 0:  # counter
            spins += 1
            tl.atomic_add(scratch + 1, 1, sem="relaxed")
    elif HOW == "sleep":
        while tl.atomic_add(flags, 0) == 0:  # sleep
            spins += 1
            tl.inline_asm_elementwise("nanosleep.u32 $1; mov.u32 $0, 0;", "=r,r", [spins], tl.int32, False, 1)
    elif HOW == "in turn":
        while tl.atomic_add(flags + spins, 0) == 0:  # in turn
            spins = (spins + 1) % 4
    elif HOW == "nested":
        while tl.atomic_add(flags, 0) == 0:  # nested
            delay = 0
            while delay < 3:
                delay += 1
    elif HOW == "under a lock":
        while spins == 0:  # under a lock
            while tl.atomic_cas(scratch + 2, 0, 1) == 1:
                pass
            spins = tl.atomic_add(flags, 0)
            tl.atomic_xchg(scratch + 2, 0)
    tl.atomic_max(scratch, spins)


SPINS = ["cas", "volatile", "tile", "helper", "counter", "sleep", "in turn", "nested", "under a lock"]


@tilec.jit
def wait_for_program(flags, scratch, done, setter, HOW: tl.constexpr):
    if tl.program_id(0) == setter:
        tl.atomic_xchg(flags + tl.arange(0, 4), 1)
    else:
        spin(flags, scratch, HOW)
        tl.atomic_add(done, 1)


def counters(*sizes):
    return [np.zeros(size, np.int32) for size in sizes]


@pytest.mark.parametrize("how", SPINS)
def test_a_wait_ends_if_a_later_program_ends_it_and_is_a_deadlock_if_none_does(emulator, how):
    flags, scratch, done = counters(4, 4, 1)
    wait_for_program[(4,)](flags, scratch, done, 3, how)
    assert done == 3
    with pytest.raises(tilec.KernelFault, match=r"deadlock.*\n.*program \(0, 0, 0\), program \(1, 0, 0\)") as caught:
        wait_for_program[(2,)](*counters(4, 4, 1), 3, how)
    assert f"# {how}\n" in str(caught.value)


@tilec.jit
def rotate(x, arrived, rounds):
    me, everyone = tl.program_id(0), tl.num_programs(0)
    for trip in range(rounds):
        tl.store(x + (trip + 1) % 2 * everyone + me, tl.load(x + trip % 2 * everyone + (me + 1) % everyone))
        tl.atomic_add(arrived, 1, sem="release")
        while tl.atomic_add(arrived, 0, sem="acquire") < (trip + 1) * everyone:
            pass


def test_a_grid_barrier(emulator, monkeypatch):
    monkeypatch.setenv("TILEC_CHECK", "races")
    x = np.tile(np.arange(12, dtype=np.int32), (2, 1))
    rotate[(12,)](x, *counters(1), 4)
    assert x[0].tolist() == np.roll(np.arange(12), -4).tolist()


def test_a_barrier_takes_few_spins_for_each_program(monkeypatch):
    @tilec.jit
    def count_spins(arrived, spins):
        tl.atomic_add(arrived, 1)
        while tl.atomic_add(arrived, 0) < tl.num_programs(0):
            tl.atomic_add(spins, 1)

    monkeypatch.setenv("TILEC_BACKEND", "interp")
    arrived, spins = counters(1, 1)
    count_spins[(300,)](arrived, spins)
    assert spins < 10 * 300


def test_a_barrier_of_more_programs_than_a_gpu_holds(emulator, monkeypatch):
    for module in ("interpreter", "simulator.scheduler"):
        monkeypatch.setattr(f"tilec.emulator.{module}.MULTIPROCESSORS", 1)
    with pytest.raises(tilec.KernelFault, match="the rest of the grid cannot start"):
        rotate[(40,)](*counters(80, 1), 1)


def test_a_chain_of_waits_for_later_programs(emulator):
    @tilec.jit
    def suffix_sums(sums, flags):
        me, total = tl.program_id(0), tl.program_id(0)
        if me + 1 < tl.num_programs(0):
            wait_for(flags + me + 1)
            total += tl.load(sums + me + 1)
        tl.store(sums + me, total)
        tl.atomic_xchg(flags + me, 1)

    sums, flags = counters(30, 30)
    suffix_sums[(30,)](sums, flags)
    assert sums.tolist() == np.arange(30)[::-1].cumsum()[::-1].tolist()


def test_two_programs_that_wait_for_each_other_at_different_lines(emulator):
    @tilec.jit
    def polite(flags):
        if tl.program_id(1) == 0:
            wait_for(flags + 1)
        else:
            wait_for(flags)
        tl.atomic_xchg(flags + tl.program_id(1), 1)

    with pytest.raises(tilec.KernelFault, match=r"called from .*\(0, 0, 0\)\n.*called from .*\(0, 1, 0\)"):
        polite[(1, 2)](*counters(2))


@pytest.mark.parametrize("how", ["gives up", "sets it", "counts in memory"])
def test_a_loop_that_ends_by_itself_is_no_deadlock(emulator, how):
    @tilec.jit
    def impatient(flag, HOW: tl.constexpr):
        spins = 0
        if HOW == "gives up":
            while (tl.atomic_add(flag, 0) == 0) & (spins < 60):
                spins += 1
            tl.store(flag, spins)
        elif HOW == "sets it":
            while tl.atomic_add(flag, 0) == 0:
                spins += 1
                if spins == 60:
                    tl.store(flag, 60)
        else:
            while tl.load(flag) < 60:
                tl.atomic_add(flag, 1)

    (flag,) = counters(1)
    impatient[(1,)](flag, how)
    assert flag == 60


def test_a_host_thread_ends_a_wait(emulator, monkeypatch):
    """The thread acts only once the emulator has found the kernel stuck."""
    monkeypatch.setenv("TILEC_DEADLOCK_SECONDS", "60")
    stuck, (flags, scratch, done) = threading.Event(), counters(4, 4, 1)
    are_stuck = residency._are_stuck
    monkeypatch.setattr(residency, "_are_stuck", lambda *given: are_stuck(*given) and not stuck.set())
    threading.Thread(target=lambda: stuck.wait(60) and flags.fill(1), daemon=True).start()
    wait_for_program[(2,)](flags, scratch, done, 3, "cas")
    assert done == 2


def test_a_huge_grid_starts_at_once_and_stays_small(emulator):
    @tilec.jit
    def fill(out):
        tl.store(out + tl.program_id(0), 1)

    (out,) = counters(50)
    fill[(1,)](out)
    tracemalloc.start()
    try:
        with pytest.raises(tilec.KernelFault, match=r"\(50, 0, 0\)"):
            fill[(2**31 - 1, 65535, 1)](out)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
