"""Atomics order what surrounds them, TMA is fenced from the threads' accesses, and roles keep program order."""

import re

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper, product, small_integers
from tilec.language import hopper


@tilec.jit
def square(base, number=0):
    i = tl.arange(0, 64)
    return base + number * 4096 + i[:, None] * 64 + i[None, :]


@tilec.jit
def sum_of_squares(a, first=0):
    total = tl.zeros((64, 64), tl.float32)
    for step in range(2):
        x = tl.load(square(a, first + step))
        total = tl.dot(x, x, total)
    return total


def steps_of(compiled):
    """The instructions that order memory, in the order of the text."""
    names = {
        "cp.async.bulk.tensor.global": "tma_store",
        "cp.async.bulk.wait_group 0 loc": "wait",
        "bar.sync": "barrier",
        "nvvm.barrier0": "barrier",
        "llvm.fence": "fence",
        "atom.relaxed": "atomic",
        "red.relaxed": "atomic",
        "atom.acquire": "acquire",
        "atom.acq_rel": "acquire",
    }
    return " ".join(names[found] for found in re.findall("|".join(map(re.escape, names)), compiled.asm["nvvm"]))


@on_hopper
@pytest.mark.parametrize("size", [1, 4, 256])
def test_the_last_program_sums_what_the_others_released(backend, rng, size):
    @tilec.jit
    def split(a, parts, c, counters, SIZE: tl.constexpr):
        tl.store(square(parts, tl.program_id(0)), sum_of_squares(a, 2 * tl.program_id(0)))
        if tl.max(tl.atomic_add(counters + tl.arange(0, SIZE), 1)) == 2:
            tl.store(square(c), tl.load(square(parts, 0)) + tl.load(square(parts, 1)) + tl.load(square(parts, 2)))

    a, c = small_integers(rng, (6, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    split[(3,)](a, np.full((3, 64, 64), np.nan, np.float32), c, np.zeros(size, np.int32), size)
    assert_equal(c, product(a, a).sum(0))


@on_hopper
@pytest.mark.parametrize("how", ["release", "barrier"])
def test_a_tma_store_finishes_before_a_signal(backend, rng, how):
    @tilec.jit
    def publish(a, c, flags, HOW: tl.constexpr):
        tl.store(square(c), sum_of_squares(a))
        if HOW == "barrier":
            tl.debug_barrier()
        tl.atomic_xchg(flags + tl.arange(0, 4), 1, sem="release" if HOW == "release" else "relaxed")

    a, c = small_integers(rng, (2, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    compiled = publish[(1,)](a, c, np.zeros(4, np.int32), how)
    assert_equal(c, product(a, a).sum(0))
    assert re.search(r"tma_store (wait )+barrier (fence )?atomic", steps_of(compiled))


@on_hopper
@pytest.mark.parametrize(("size", "sem"), [(0, "relaxed"), (4, "relaxed"), (4, "acquire"), (256, "acq_rel")])
def test_no_load_starts_before_a_spin_ends(backend, rng, size, sem):
    @tilec.jit
    def relay(flags, source, a, c, SIZE: tl.constexpr, SEM: tl.constexpr):
        at = flags + tl.arange(0, SIZE) if SIZE else flags
        if tl.program_id(0) == 1:
            for step in range(2):
                tl.store(square(source, step), 1.0)
            tl.atomic_xchg(at, 1, sem="relaxed" if SEM == "relaxed" else "release")
        else:
            while (tl.min(tl.atomic_add(at, 0, sem=SEM)) if SIZE else tl.atomic_add(at, 0, sem=SEM)) == 0:
                pass
            tl.store(square(c), sum_of_squares(a))

    a, c, flags = np.zeros((2, 64, 64), np.float16), np.zeros((64, 64), np.float32), np.zeros(256, np.int32)
    relay[(2,)](flags, a, a, c, size, sem)
    assert_equal(c, 128)
    # Told that nothing here writes `a`, the compiler must still allow for another kernel that does.
    flags[:] = 0
    compiled = relay[(2,)](flags, a.copy(), a, c, size, sem, warp_specialize=True)
    assert compiled.plan.threads == 128 and not compiled.plan.persistent
    assert "barrier fence atomic" in steps_of(compiled) and re.search("atomic fence|acquire", steps_of(compiled))


@on_hopper
def test_sums_into_memory_hold_up_no_load(backend, rng):
    @tilec.jit
    def accumulate(a, c):
        for step in range(3):
            x = tl.load(square(a, step))
            tl.atomic_add(square(c), tl.dot(x, x))

    a, c = small_integers(rng, (3, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    compiled = accumulate[(2,)](a, c)
    assert_equal(c, 2 * product(a, a).sum(0))
    assert compiled.plan.persistent and compiled.plan.tensor_maps


@on_hopper
@pytest.mark.parametrize("programs", [1, 2], ids=["alone", "multicast"])
def test_tma_refills_a_slot_only_after_a_fence(backend, rng, programs):
    @tilec.jit
    def doubled(a, c):
        total = tl.zeros((64, 64), tl.float32)
        for step in range(12):
            x = tl.load(square(a, step))
            total = tl.dot(x * 2, x, total)
        tl.store(square(c, tl.program_id(0)), total)

    a, c = small_integers(rng, (12, 64, 64), np.float16), np.zeros((programs, 64, 64), np.float32)
    plan = doubled[(programs,)](a, c, warp_specialize=programs > 1).plan
    assert plan.tensor_maps and plan.cluster == programs
    assert_equal(c, [2 * product(a, a).sum(0)] * programs)


@on_hopper
def test_tma_stores_over_what_threads_loaded(backend, rng):
    @tilec.jit
    def add_to(a, c):
        tl.store(square(c), sum_of_squares(a) + tl.load(square(c)).T)

    a, c = small_integers(rng, (2, 64, 64), np.float16), small_integers(rng, (64, 64), np.float32)
    expected = product(a, a).sum(0) + c.T
    assert "fence.proxy.async.global" in add_to[(1,)](a, c).asm["ptx"]
    assert_equal(c, expected)


@tilec.jit
def through_scratch(x, scratch, out, trips, ROLES: tl.constexpr):
    ring, tile = hopper.ring(2, hopper.shared((64, 64), tl.float16)), tl.load(square(x))
    for _ in range(trips):
        tl.store(square(scratch).T, tile + 1)
        if not ROLES or hopper.is_producer():
            (slot,) = ring.acquire()
            hopper.tma_load(slot, square(scratch))
            ring.publish()
        if not ROLES or not hopper.is_producer():
            (slot,) = ring.wait()
            tile = slot.load()
            ring.release()
    tl.store(square(out), tile)


@pytest.mark.parametrize(
    "backend", ["interp", "sim-sm_90a", pytest.param("cuda-sm_90a", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("has_roles", [False, True])
def test_an_explicit_tma_load_sees_an_earlier_store(backend, rng, has_roles):
    x, out = small_integers(rng, (64, 64), np.float16), np.zeros((64, 64), np.float16)
    through_scratch[(1,)](x, np.full((64, 64), np.nan, np.float16), out, 5, has_roles)
    assert_equal(out, x.T + 5)


@tilec.jit
def take_a_square(a, cursor, out, IS_ATOMIC: tl.constexpr):
    ring = hopper.ring(2, hopper.shared((64, 64), tl.float16))
    if IS_ATOMIC:
        number = tl.atomic_add(cursor, 1)
    else:
        number = tl.load(cursor)
        tl.store(cursor, number + 1)
    if hopper.is_producer():
        (slot,) = ring.acquire()
        hopper.tma_load(slot, square(a, number))
        ring.publish()
    else:
        (slot,) = ring.wait()
        tl.store(square(out), slot.load())
        ring.release()
    tl.store(cursor + 1, 7)


@on_hopper
def test_the_producer_reads_a_scalar_before_it_is_overwritten(backend, rng, monkeypatch):
    a = small_integers(rng, (3, 64, 64), np.float16)
    for seed in range(4):
        monkeypatch.setenv("TILEC_SIM_SEED", str(seed))
        cursor, out = np.array([1, 0], np.int32), np.zeros((64, 64), np.float16)
        take_a_square[(1,)](a, cursor, out, False)
        assert_equal(out, a[1], seed)
        assert_equal(cursor, [2, 7])


@tilec.jit
def fill_with(ring, pointers, FILL: tl.constexpr):
    getattr(hopper, FILL)(ring.acquire()[0], pointers)
    ring.publish()


@tilec.jit
def take(ring):
    tile = ring.wait()[0].load()
    ring.release()
    return tile


@tilec.jit
def in_order(a, cursor, out, n, CASE: tl.constexpr, FILL: tl.constexpr):
    """Every case adds up `n` squares of ones. The first square of `a` starts as zeros, and the second as ones."""
    ring, total = hopper.ring(2, hopper.shared((64, 64), tl.float16)), tl.zeros((64, 64), tl.float16)
    if CASE == "store, fill":
        tl.store(square(a), 1.0)
        for _ in range(n):
            if hopper.is_producer():
                fill_with(ring, square(a), FILL)
            else:
                total += take(ring)
    elif CASE == "store, release, fill":
        signal = hopper.ring(1, hopper.shared((64, 64), tl.float16))
        if hopper.is_producer():
            for _ in range(2):
                fill_with(signal, square(a, 1), "tma_load")
            for _ in range(n):
                fill_with(ring, square(a), FILL)
        else:
            tl.store(square(a), 1.0)
            take(signal)
            take(signal)
            for _ in range(n):
                total += take(ring)
    elif CASE == "store, load, again":
        for trip in range(n):
            tl.store(cursor, trip)
            if hopper.is_producer():
                fill_with(ring, square(a, tl.load(cursor) == trip), FILL)
        # The ring holds them all.
        if not hopper.is_producer():
            for _ in range(n):
                total += take(ring)
    else:
        if CASE == "common load, store":
            number = tl.load(cursor)
        if hopper.is_producer():
            if CASE == "load, store":
                number = tl.load(cursor)
            for _ in range(n):
                fill_with(ring, square(a, tl.load(cursor) if CASE == "loads, waits, store" else number), FILL)
        if CASE != "loads, waits, store":
            tl.store(cursor, 0)
        if not hopper.is_producer():
            for _ in range(n):
                total += take(ring)
        tl.store(cursor, 0)
    tl.store(square(out), total)


@pytest.mark.parametrize(
    "backend", ["interp", "sim-sm_90a", pytest.param("cuda-sm_90a", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    ("case", "fill", "trips"),
    [
        ("store, fill", "copy", 3),
        ("store, release, fill", "copy", 3),
        ("store, load, again", "copy", 2),
        ("common load, store", "copy", 3),
        ("load, store", "copy", 5),
        ("load, store", "tma_load", 5),
        ("loads, waits, store", "tma_load", 5),
    ],
)
def test_every_warp_of_the_producer_keeps_its_order_with_stores(backend, monkeypatch, case, fill, trips):
    for seed in range(3 if backend.startswith("sim") else 1):
        monkeypatch.setenv("TILEC_SIM_SEED", str(seed))
        a, out = np.arange(2, dtype=np.float16).repeat(4096), np.zeros(4096, np.float16)
        in_order[(1,)](a, np.ones(1, np.int32), out, trips, case, fill)
        assert_equal(out, trips, seed)


def test_the_producer_does_not_repeat_an_atomic():
    with pytest.raises(tilec.CompilationError, match=r"(?s)cannot repeat it.*tl.atomic_add"):
        take_a_square.warmup(tl.float16, tl.int32, tl.float16, True).asm["nvvm"]


@on_hopper
@pytest.mark.parametrize("programs", [8, 600])
def test_multicast_with_uneven_programs(backend, rng, programs):
    @tilec.jit
    def uneven(a, b, c):
        program, total, cursor = tl.program_id(0), tl.zeros((64, 64), tl.float32), tl.program_id(0)
        for step in range(2):
            x = tl.load(square(a, cursor % 3))
            total = tl.dot(x, tl.load(square(b, program // 4 % 2 * 2 + step)), total)
            cursor = cursor * 2 + 1
        ones = tl.full((64, 64), 1, tl.float16)
        for _ in range(program % 3):
            total = tl.dot(ones, ones, total)
        tl.store(square(c, program), total)

    if backend.startswith("sim") and programs > 8:
        programs = 14
    a, b = small_integers(rng, (3, 64, 64), np.float16), small_integers(rng, (4, 64, 64), np.float16)
    c, p = np.zeros((programs, 64, 64), np.float32), np.arange(programs)
    assert uneven[(programs,)](a, b, c).plan.cluster == 2
    expected = product(a[p % 3], b[p // 4 % 2 * 2]) + product(a[(2 * p + 1) % 3], b[p // 4 % 2 * 2 + 1])
    assert_equal(c, expected + 64 * (p % 3)[:, None, None])


@on_hopper
def test_inline_ptx_that_asks_for_its_block_gets_the_programs_own(backend, rng):
    @tilec.jit
    def stamp(a, c):
        block = tl.inline_asm_elementwise("mov.u32 $0, %ctaid.x;", "=r", [], tl.int32, is_pure=True, pack=1)
        tl.store(square(c, tl.program_id(0)), sum_of_squares(a) + block)

    a, c = small_integers(rng, (2, 64, 64), np.float16), np.zeros((5, 64, 64), np.float32)
    assert not stamp[(5,)](a, c).plan.persistent
    assert_equal(c, product(a, a).sum(0) + np.arange(5)[:, None, None])


@on_hopper
def test_inline_ptx_reads_no_memory_in_the_padding(backend):
    @tilec.jit
    def by_hand(x, out):
        i = tl.arange(0, 931)
        tl.store(out + i, tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [x + i], tl.int32, True, 1))

    x, out = np.arange(931, dtype=np.int32), np.zeros(931, np.int32)
    by_hand[(1,)](x, out)
    assert_equal(out, x)


@pytest.mark.parametrize("name", ["add", "max", "xchg", "or"])
def test_a_scalar_atomic_carries_its_own_order_and_scope(name):
    @tilec.jit
    def update(x, out, FUNCTION: tl.constexpr):
        tl.store(out, FUNCTION(x, 1, scope="sys"))

    ptx = update.warmup(tl.int32, tl.int32, getattr(tl, f"atomic_{name}"), arch=90).asm["ptx"]
    assert "atom.acq_rel.sys.global" in ptx and "fence" not in ptx
