"""`TILEC_CHECK=races`."""

import linecache
import re

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.language import hopper


@pytest.fixture(autouse=True)
def check_races(monkeypatch):
    monkeypatch.setenv("TILEC_CHECK", "races")


def zeros(*sizes):
    return [np.zeros(size, np.int32) for size in sizes]


def race(launch, *arguments, **options):
    """The comments on the two lines that the fault names, the later access first, and the two programs."""
    with pytest.raises(tilec.KernelFault, match="race in global memory") as caught:
        launch(*arguments, **options)
    message, where = caught.value.message, caught.value.location
    lines = where.line, int(re.search(r"\.py:(\d+)", message)[1])
    marks = [linecache.getline(where.file, line).partition("# ")[2].strip() for line in lines]
    return marks, re.findall(r"by program (\(.*?\))", message)


@tilec.jit
def careless_sum(total):
    old = tl.load(total)  # load
    tl.store(total, old + 1)  # store


def test_a_load_and_a_store_in_place_of_an_atomic(emulator):
    assert race(careless_sum[(1, 1, 2)], *zeros(1)) == (["load", "store"], ["(0, 0, 1)", "(0, 0, 0)"])


def test_the_setting(emulator, monkeypatch):
    (total,) = zeros(1)
    monkeypatch.delenv("TILEC_CHECK")
    careless_sum[(2,)](total)
    monkeypatch.setenv("TILEC_CHECK", " races,")
    race(careless_sum[(2,)], total)
    monkeypatch.setenv("TILEC_CHECK", "races,race")
    with pytest.raises(tilec.Error, match="TILEC_CHECK has 'race'"):
        careless_sum[(2,)](total)


@tilec.jit
def touch(p, HOW: tl.constexpr):
    value = 0
    if HOW == "load":
        value = tl.load(p)
    elif HOW == "volatile":
        value = tl.load(p, volatile=True)
    elif HOW == "store":
        tl.store(p, 1 + tl.program_id(0))
    elif HOW == "store zero":
        tl.store(p, 0)
    elif HOW == "store and load":
        tl.store(p, 7)
        value = tl.load(p)
    elif HOW == "add":
        tl.atomic_add(p, 1)
    elif HOW == "add and load":
        tl.atomic_add(p, 1)
        value = tl.load(p)
    return value


@tilec.jit
def meet(x, seen, FIRST: tl.constexpr, SECOND: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(seen, touch(x, FIRST))
    else:
        tl.store(seen + 1, touch(x, SECOND))


RACING = ["load/store", "store/load", "store/store", "store/add", "add/store", "load/add", "add/load", "store/volatile"]


@pytest.mark.parametrize("pair", [*RACING, "store zero/add", "add/add and load"])
def test_accesses_that_race(emulator, pair):
    assert race(meet[(2,)], *zeros(1, 2), *pair.split("/"))[1] == ["(1, 0, 0)", "(0, 0, 0)"]


@pytest.mark.parametrize("pair", ["add/add", "add/volatile", "load/store zero", "store and load/store and load"])
def test_accesses_that_do_not_race(emulator, pair):
    x, seen = zeros(1, 2)
    meet[(2,)](x, seen, *pair.split("/"))
    assert seen[1] in (0, x[0])


@tilec.jit
def locked_sum(total, lock, TAKE: tl.constexpr, GIVE: tl.constexpr, SCOPE: tl.constexpr = "gpu"):
    at = total + tl.arange(0, 256)
    while tl.atomic_cas(lock, 0, 1, sem=TAKE, scope=SCOPE) == 1:
        pass
    old = tl.load(at)  # load
    tl.store(at, old + 1)  # store
    tl.atomic_xchg(lock, 0, sem=GIVE, scope=SCOPE)


@pytest.mark.parametrize("orders", [("acquire", "release"), (None, None)])
def test_a_lock(emulator, orders):
    total, lock = zeros(256, 1)
    locked_sum[(6,)](total, lock, *orders)
    assert (total == 6).all()


@pytest.mark.parametrize("orders", [("relaxed", "relaxed"), ("acquire", "relaxed"), (None, None, "cta")])
def test_a_lock_that_orders_nothing(emulator, orders):
    assert race(locked_sum[(2,)], *zeros(256, 1), *orders)[0] == ["load", "store"]


def test_fences_in_inline_ptx_order_relaxed_atomics(emulator):
    @tilec.jit
    def hand_over(x, flag, FENCE: tl.constexpr):
        if tl.program_id(0) == 1:
            tl.store(x, 1)  # write
            tl.inline_asm_elementwise(FENCE + "; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
            tl.atomic_xchg(flag, 1, sem="relaxed")
        else:
            while tl.load(flag, volatile=True) == 0:
                pass
            tl.inline_asm_elementwise(FENCE + "; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
            tl.store(x + 1, tl.load(x))  # read

    x, flag = zeros(2, 1)
    hand_over[(2,)](x, flag, "fence.acq_rel.gpu")
    assert x[1] == 1
    assert race(hand_over[(2,)], *zeros(2, 1), "membar.cta") == (["read", "write"], ["(0, 0, 0)", "(1, 0, 0)"])


@tilec.jit
def last_program_sums(parts, count, total, careless, LATE: tl.constexpr = False):
    me = tl.program_id(0)
    if not LATE:
        tl.store(parts + me, me + 1)  # part
    if me == careless:
        before = tl.atomic_add(count, 1, sem="relaxed")
    else:
        before = tl.atomic_add(count, 1)
    if LATE:
        tl.store(parts + me, me + 1)  # late
    if before == 7:
        tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 8))))  # sum
        tl.store(count, 0)


def test_the_last_program_sums(emulator):
    parts, count, total = zeros(8, 1, 1)
    last_program_sums[(8,)](parts, count, total, -1)
    assert (total, count) == (36, 0)
    assert race(last_program_sums[(8,)], *zeros(8, 1, 1), 3) == (["sum", "part"], ["(7, 0, 0)", "(3, 0, 0)"])
    assert race(last_program_sums[(8,)], *zeros(8, 1, 1), 7)[0] == ["sum", "part"]
    assert race(last_program_sums[(8,)], *zeros(8, 1, 1), -1, True)[0] == ["sum", "late"]


def test_one_of_many_readers_does_not_release(emulator):
    @tilec.jit
    def last_program_overwrites(x, copies, count, careless):
        me = tl.program_id(0)
        tl.store(copies + me, tl.load(x))  # read
        if me == careless:
            tl.atomic_add(count, 1, sem="relaxed")
        elif tl.atomic_add(count, 1) == 11:
            tl.store(x, 5)  # write

    last_program_overwrites[(12,)](*zeros(1, 12, 1), -1)
    assert race(last_program_overwrites[(12,)], *zeros(1, 12, 1), 4) == (["write", "read"], ["(11, 0, 0)", "(4, 0, 0)"])


def test_order_passes_along_a_chain_but_not_through_another_flag(emulator):
    @tilec.jit
    def relay(x, flags, skip):
        me = tl.program_id(0)
        if me == 0:
            tl.store(x, 1)  # write
        elif me != skip:
            while tl.atomic_add(flags + me - 1, 0, sem="acquire") == 0:
                pass
        if me == 3:
            tl.store(x + 1, tl.load(x))  # read
        tl.atomic_xchg(flags + me, 1, sem="release")

    x, flags = zeros(2, 4)
    relay[(4,)](x, flags, -1)
    assert x[1] == 1
    assert race(relay[(4,)], *zeros(2, 4), 2) == (["read", "write"], ["(3, 0, 0)", "(0, 0, 0)"])


def test_neighbours_in_one_word_and_views_of_one_array(emulator):
    @tilec.jit
    def shift(source, target):
        tl.store(target + tl.program_id(0), tl.load(source + tl.program_id(0)) + 1)

    x = np.zeros(9, np.int8)
    shift[(8,)](x, x)
    assert race(shift[(8,)], x, x[1:])[1] == ["(1, 0, 0)", "(0, 0, 0)"]


@tilec.jit
def matmul(a, b, c, K, tiles):
    i, k = tl.arange(0, 64), tl.arange(0, 32)
    rows, total = tl.program_id(0) * 64 + i, tl.zeros((64, 64), tl.float32)
    for first in range(0, K, 32):
        x = tl.load(a + rows[:, None] * K + (first + k)[None, :])
        total = tl.dot(x, tl.load(b + (first + k)[:, None] * 64 + i[None, :]), total)
    tl.store(c + (tl.program_id(0) % tiles * 64 + i)[:, None] * 64 + i[None, :], total)  # store


def test_two_programs_that_one_block_would_run(emulator, rng, monkeypatch):
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((320, 64), (64, 64)))
    c = np.zeros((320, 64), np.float32)
    monkeypatch.setenv("TILEC_PLANNING", "given")
    compiled = matmul[(5,)](a, b, c, 64, 5)
    assert compiled.plan.persistent and "cp.async.bulk.tensor.global" in compiled.asm["nvvm"]
    np.testing.assert_array_equal(c, a @ b)
    assert race(matmul[(5,)], a, b, 0 * c, 64, 4) == (["store", "store"], ["(4, 0, 0)", "(0, 0, 0)"])


def test_a_program_that_spans_a_cluster(emulator):
    @tilec.jit
    def center(x, stride, N: tl.constexpr):
        at = x + tl.program_id(0) * stride + tl.arange(0, N)
        row = tl.load(at)  # load
        tl.store(at, row - tl.max(row))  # store

    x = np.ones(2**17, np.float32)
    assert center[(2,)](x, 2**16, 2**16).plan.blocks_per_program > 1
    assert race(center[(2,)], x + 1, 2**15, 2**16) == (["load", "store"], ["(1, 0, 0)", "(0, 0, 0)"])


@tilec.jit
def stream_k(a, b, partials, c, flags, K, SEM: tl.constexpr):
    """Each program takes a part of K, and the first adds up what the later ones leave."""
    me, i, k = tl.program_id(0), tl.arange(0, 64), tl.arange(0, 32)
    at, total = i[:, None] * 64 + i[None, :], tl.zeros((64, 64), tl.float32)
    for first in range(me * 32, K, 96):
        x = tl.load(a + i[:, None] * K + (first + k)[None, :])
        total = tl.dot(x, tl.load(b + (first + k)[:, None] * 64 + i[None, :]), total)
    if me == 0:
        for other in range(1, 3):
            while tl.atomic_cas(flags + other, 1, 1) != 1:
                pass
            total += tl.load(partials + other * 4096 + at)  # load
        tl.store(c + at, total)
    else:
        tl.store(partials + me * 4096 + at, total)  # store
        tl.atomic_xchg(flags + me, 1, sem=SEM)


def test_stream_k(emulator, rng):
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((64, 192), (192, 64)))
    partials, c = np.zeros((3, 64, 64), np.float32), np.zeros((64, 64), np.float32)
    stream_k[(3,)](a, b, partials, c, *zeros(3), 192, "release")
    np.testing.assert_array_equal(c, a @ b)
    marks, programs = race(stream_k[(3,)], a, b, 0 * partials, c, *zeros(3), 192, "relaxed")
    assert (marks, programs) == (["load", "store"], ["(0, 0, 0)", "(1, 0, 0)"])


def test_an_explicit_tma_load(emulator):
    @tilec.jit
    def square_then_clobber(x, out):
        ring, i = hopper.ring(1, hopper.shared((64, 64), tl.float16)), tl.arange(0, 64)
        at = i[:, None] * 64 + i[None, :]
        (slot,) = ring.acquire()
        hopper.tma_load(slot, x + at)  # load
        ring.publish()
        (slot,) = ring.wait()
        tl.store(out + at, hopper.mma(slot, slot, tl.zeros((64, 64), tl.float32), grid=(1, 1)))
        ring.release()
        tl.store(x, 2, mask=tl.program_id(0) == 1)  # store

    x, out = np.ones((64, 64), np.float16), np.zeros((64, 64), np.float32)
    assert race(square_then_clobber[(2,)], x, out) == (["store", "load"], ["(1, 0, 0)", "(0, 0, 0)"])


def test_an_array_that_only_a_table_names(emulator):
    @tilec.jit
    def mark(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.int32)), 1 + tl.program_id(0))  # store

    x = tilec.to_device(*zeros(1))
    assert race(mark[(2,)], np.array([x.ctypes.data]))[0] == ["store", "store"]
