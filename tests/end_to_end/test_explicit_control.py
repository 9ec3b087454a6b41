"""`tilec.language.hopper`."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper, product, small_integers
from tilec.language import hopper
from tilec.layout import Layout

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/scheduled_matmul.py"))


@tilec.jit
def square(base, top=0):
    i = tl.arange(0, 64)
    return base + (top + i)[:, None] * 64 + i[None, :]


@on_hopper
@pytest.mark.parametrize(("programs", "options"), [(2, {}), (4, {"multicast": False}), (2, {"tma": False})])
def test_the_scheduled_matmul(backend, rng, programs, options):
    a, b = small_integers(rng, (200, 136), np.float16), small_integers(rng, (136, 72), np.float16)
    c = np.zeros((200, 72), np.float32)
    compiled = EXAMPLE["scheduled_matmul"][(programs,)](a, b, c, 200, 72, 136, 64, 64, 64, 2, **options)
    assert_equal(c, product(a, b))
    assert backend == "interp" or compiled.plan.cluster == (1 if options else 2)


@on_hopper
def test_a_ring_without_a_producer_beside_an_ordinary_dot(backend, rng):
    @tilec.jit
    def two_ways(x, y, out, trips):
        ring = hopper.ring(2, hopper.shared((64, 64), tl.float16))
        hopper.tma_load(ring.acquire()[0], square(x))
        ring.publish()
        total = tl.zeros((64, 64), tl.float32)
        for trip in range(trips):
            if trip + 1 < trips:
                hopper.tma_load(ring.acquire()[0], square(x, trip * 64 + 64))
                ring.publish()
            (held,) = ring.wait()
            total = tl.dot(held.load(), tl.load(square(y, trip * 64)), total)
            ring.release()
        tl.store(square(out), total)

    x, y = (small_integers(rng, (5, 64, 64), np.float16) for _ in range(2))
    two_ways[(1,)](x, y, out := np.zeros((64, 64), np.float32), 5)
    assert_equal(out, product(x, y).sum(0))


@on_hopper
def test_a_tma_load_may_wrap_only_in_rows_that_are_not_stored(backend, rng):
    @tilec.jit
    def wrapped(x, out, rows, IS_MASKED: tl.constexpr):
        i, ring = tl.arange(0, 64), hopper.ring(1, hopper.shared((64, 64), tl.float16))
        hopper.tma_load(ring.acquire()[0], x + (i % rows)[:, None] * 64 + i[None, :])
        ring.publish()
        tl.store(square(out), ring.wait()[0].load(), mask=i[:, None] < (rows if IS_MASKED else 64))
        ring.release()

    x, out = small_integers(rng, (40, 64), np.float16), np.zeros((64, 64), np.float16)
    wrapped[(1,)](x, out, 40, True)
    assert_equal(out[:40], x)
    with pytest.raises(tilec.CompilationError, match="its indices wrap"):
        wrapped[(1,)](x, out, 40, False)


def test_a_chosen_atom_and_grid(backend, rng):
    @tilec.jit
    def gram(x, out):
        held = hopper.to_shared(tl.load(square(x)))
        total = hopper.mma(held, held.transposed(), tl.zeros((64, 64), tl.float32), grid=(1, 4), atom="mma.sync")
        tl.store(square(out), total)

    x, out = small_integers(rng, (64, 64), np.float16), np.zeros((64, 64), np.float32)
    compiled = gram[(1,)](x, out)
    assert_equal(out, product(x, x.T))
    assert backend == "interp" or compiled.asm["ptx"].count("mma.sync") == 4 * 2 * 4


def test_a_pinned_layout_keeps_a_row_in_a_thread(backend, rng):
    @tilec.jit
    def row_sums(x, out, LAYOUT: tl.constexpr):
        i = tl.arange(0, 128)
        tl.store(out + i, tl.sum(hopper.pin(tl.load(x + i[:, None] * 16 + tl.arange(0, 16)[None, :]), LAYOUT), 1))

    x, out = small_integers(rng, (128, 16), np.float32), np.zeros(128, np.float32)
    compiled = row_sums[(1,)](x, out, Layout.parse("(128,16):(16,1)"))
    assert_equal(out, x.sum(1))
    assert backend == "interp" or "shfl.sync.bfly" not in compiled.asm["ptx"]


@on_hopper
def test_a_chosen_cluster(backend, rng):
    @tilec.jit
    def total(x, out):
        hopper.cluster(4)
        tl.store(out, tl.sum(tl.load(x + tl.arange(0, 4096))))

    x, out = small_integers(rng, 4096, np.int32), np.zeros(1, np.int32)
    compiled = total[(1,)](x, out)
    assert out[0] == x.sum() and (backend == "interp" or compiled.plan.cluster == 4)


@tilec.jit
def misuse(x, CASE: tl.constexpr):
    ring, zero = hopper.ring(1, hopper.shared((64, 64), tl.float16)), tl.zeros((64, 64), tl.float32)
    if hopper.is_producer():
        for _ in range(2):
            (slot,) = ring.acquire()
            hopper.tma_load(slot, square(x) + (CASE == "unaligned"))  # unaligned
            if CASE == "store":
                tl.store(x, 0)  # store
            ring.publish()
    else:
        for _ in range(3 if CASE == "starved" else 2):
            (held,) = ring.wait()
            if CASE == "refill":
                hopper.copy(held, square(x))  # refill
            zero = hopper.mma(held, held, zero, grid=(1, 3) if CASE == "grid" else (1, 1))  # grid
            if CASE != "greedy":
                ring.release()
        if CASE == "stray":
            zero += held.load()  # stray
        if CASE == "threads":
            zero = hopper.pin(zero, "(64,64):(64,1)")  # threads
        if CASE == "layout":
            zero = hopper.pin(zero, "(128,")  # layout
        tl.store(square(x, 64), zero)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("unaligned", "TMA cannot take this, as its rows"),
        ("store", "a producer can only fill rings"),
        ("refill", "fill what acquire"),
        ("grid", "does not divide the kernel's 1 warpgroups"),
        ("greedy", r"release\(\) is never called"),
        ("stray", "held|cannot leave the loop"),
        ("threads", "has 64 threads"),
        ("layout", "cannot pin this"),
    ],
)
def test_misuse_is_refused_at_its_line(monkeypatch, case, message):
    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    with pytest.raises(tilec.CompilationError, match=message) as caught:
        misuse.warmup(tl.float16, case)
    assert not isinstance(caught.value, tilec.InternalError)
    assert case == "greedy" or misuse.lines[caught.value.location.line - 1].endswith(f"# {case}\n")


@pytest.mark.parametrize("emulator", ["interp", "sim"])
def test_a_wait_too_many_is_a_deadlock(monkeypatch, emulator):
    monkeypatch.setenv("TILEC_BACKEND", emulator)
    with pytest.raises(tilec.KernelFault, match="deadlock"):
        misuse[(1,)](np.zeros((128, 64), np.float16), "starved")


def test_rings_need_hopper(monkeypatch):
    monkeypatch.setenv("TILEC_TARGET", "sm_80")
    with pytest.raises(tilec.CompilationError, match="needs the target sm_90a"):
        misuse.warmup(tl.float16, "")
