"""Wide accesses rest on facts about addresses and masks. These try to make the compiler believe a false one."""

from dataclasses import replace

import numpy as np
import pytest
from mlir import ir

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, case_id, on_hopper
from tilec.analysis.contiguity import Contiguity
from tilec.emulator.interpreter import interpret
from tilec.emulator.memory import GlobalMemory
from tilec.ir.context import ir_scope
from tilec.ir.module import kernel_of, options_of, set_options
from tilec.ir.traverse import producer, users, values_in
from tilec.ir.types import is_integer, is_pointer
from tilec.passes.canonical.simplify import simplify

GUARD = 16


def offset_by(elements, count, dtype):
    """Zeros that start this far past a multiple of 16 bytes."""
    whole = np.zeros(count + 32, dtype)
    return whole[-whole.ctypes.data % 16 // whole.itemsize + elements :][:count]


@tilec.jit
def copy_rows(target, source, columns, pitch, FILLED: tl.constexpr):
    row, column = tl.arange(0, 4)[:, None], tl.arange(0, 128)[None, :]
    at = GUARD + row * pitch + column
    tile = tl.load(source + at, mask=column < columns, other=-1)
    tl.store(target + at, tile, mask=column < columns + FILLED)


def check_copy(dtype, offset, columns, pitch, filled=0):
    size = 2 * GUARD + 4 * pitch
    source, target = offset_by(offset, size, dtype), offset_by(offset, size, dtype)
    source[:] = np.arange(size) % 100 + 1
    expected = np.zeros(size, dtype)
    rows, source_rows = (x[GUARD:-GUARD].reshape(4, pitch) for x in (expected, source))
    rows[:, :columns], rows[:, columns : columns + filled] = source_rows[:, :columns], -1
    compiled = copy_rows[(1,)](target, source, columns, pitch, filled, num_warps=1)
    assert_equal(target, expected, f"offset {offset}")
    return compiled


def test_views_at_every_offset(backend):
    for offset in range(16):
        compiled = check_copy(np.int8, offset, 96, 128, filled=16)
        assert backend == "interp" or ("ld.global.v4.b32" in compiled.asm["ptx"]) == (offset == 0)


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "columns", "pitch"),
    [(np.float16, 96, 131), (np.float16, 99, 128), (np.float32, 98, 132), (np.float64, 96, 130)],
    ids=case_id,
)
def test_odd_pitches_and_masks_that_cut_a_vector(backend, dtype, columns, pitch):
    check_copy(dtype, 0, columns, pitch, filled=4)


@tilec.jit
def index_expressions(i, start, size):
    x = start + i
    return (
        x % size,
        x // 4,
        x // 8 * 8 + x % 8,
        (i - 64) % 16,
        size - x,
        tl.where(x < size, x, 0),
        tl.where(x <= size, x, x + 16),
        tl.where(size > x, i, i + 3),
        tl.minimum(x, size),
        x ^ 2,
        x & -4,
        (x + 112).to(tl.int8).to(tl.int32),
        (x.to(tl.uint32) % 48).to(tl.int32),
        x.to(tl.int64) * 2 - i,
    )


@on_hopper
def test_indices_that_only_look_consecutive(backend):
    @tilec.jit
    def look_up(out, table, start, size):
        i = tl.arange(0, 128)
        for number, index in enumerate(index_expressions(i, start, size)):
            tl.store(out + number * 128 + i, tl.load(table + 512 + index))

    i, table = np.arange(128), np.arange(-512, 512, dtype=np.int32)
    for start, size in [(0, 48), (32, 64), (-80, 48), (-16, -32)]:
        out, x = np.zeros((14, 128), np.int32), start + i
        look_up[(1,)](out, table, start, size, num_warps=1)
        expected = [
            *(np.fmod(x, size), np.trunc(x / 4), x, np.fmod(i - 64, 16), size - x),
            *(np.where(x < size, x, 0), np.where(x <= size, x, x + 16), np.where(size > x, i, i + 3)),
            *(np.minimum(x, size), x ^ 2, x & -4, (x + 112).astype(np.int8), x.astype(np.uint32) % 48, 2 * x - i),
        ]
        assert_equal(out, expected, (start, size))


def test_an_unsigned_index_wraps_where_it_is_masked(backend):
    @tilec.jit
    def previous(out, x):
        i = tl.arange(0, 256)
        tl.store(out + i, tl.load(x + (i.to(tl.uint32) - 1), mask=i > 0))

    x, out = np.arange(1, 257, dtype=np.int32), np.full(256, -1, np.int32)
    previous[(1,)](out, x, num_warps=1)
    assert_equal(out, np.arange(256))


def test_a_hint_on_a_clamped_index_is_trusted_only_as_far_as_a_vector(backend):
    """Triton's tutorials promise whole tiles of consecutive indices, which the last tile does not have."""

    @tilec.jit
    def clamped(out, x, count):
        i = tl.arange(0, 512)
        tl.store(out + i, tl.load(x + tl.max_contiguous(tl.multiple_of(tl.where(i < count, i, 0), 512), 512)))

    x, out = np.arange(48, dtype=np.float32), np.zeros(512, np.float32)
    clamped[(1,)](out, x, 48, num_warps=1)
    assert_equal(out[:48], x)


def test_so_is_a_hint_on_an_index_that_wraps(backend):
    @tilec.jit
    def wrapped(out, x, count):
        i = tl.arange(0, 128)
        tl.store(out + i, tl.load(x + tl.max_contiguous(tl.multiple_of(i % count, 128), 128)), i < count)

    x, out = np.arange(20, dtype=np.float32), np.zeros(20, np.float32)
    wrapped[(1,)](out, x, 20, num_warps=1)
    assert_equal(out, x)


@tilec.jit
def many_addresses(x, start, size):
    i = tl.arange(0, 32) + tl.program_id(0) * 32
    for index in index_expressions(i, start, size):
        tl.store(x + index, 0, mask=index == 999)
    tl.store(x + (i - 3).to(tl.uint32), 0, mask=i < 0)
    odd = tl.arange(4, 28)
    matrix = (start + tl.arange(0, 8))[:, None] * size + odd[None, :]
    pointers, wrapped = x + matrix, matrix
    for trip in range(start, start + 12, 4):
        pointers += size if trip % 8 == 0 else 2
        wrapped = (wrapped + trip) % 24 if trip > 0 else wrapped << 1
        tl.store(pointers + wrapped // 8, 0, mask=(matrix >= size) & (wrapped == 999))
    turned = tl.reshape(tl.trans(pointers), (4, 48)).to(tl.pointer_type(tl.int8))
    flat = tl.reshape(matrix, (16, 3, 4))
    tl.store(turned + 1, 0, mask=tl.reshape(flat * flat, (4, 48)) == -1)
    hidden_runs = (i // 8 * 8 + (i & 7))[None, :] + tl.arange(0, 4)[:, None] * 32
    promised = tl.max_contiguous(tl.multiple_of(hidden_runs, (8, 8)), (1, 8))
    tl.store(x + promised * 2, 0, mask=promised < 0)


def is_checked(value):
    """`multiple_of` speaks of runs that only the `max_contiguous` around it reveals."""
    is_half_a_promise = producer(value, "tile.hint") and any(user.name == "tile.hint" for user in users(value))
    return (is_integer(value) or is_pointer(value)) and not is_half_a_promise


def assert_true_of(facts, contents, what):
    contents = np.atleast_1d(contents).astype(np.int64)
    for axis, (contiguous, divisible, constant) in enumerate(facts.axes):
        rows = np.moveaxis(contents, axis, -1)
        runs, equal = (rows.reshape(*rows.shape[:-1], -1, length) for length in (contiguous, constant))
        assert (np.diff(runs) == facts.unit).all(), f"{what} is not contiguous: {facts}"
        assert (runs[..., 0] % divisible == 0).all(), f"{what} is not divisible: {facts}"
        assert (np.diff(equal) == 0).all(), f"{what} is not constant: {facts}"


@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (-1, -1)], ids=case_id)
@pytest.mark.parametrize(("offset", "start", "size"), [(0, 16, 48), (2, 40, 12), (1, 6, 64), (4, 32, 7)])
def test_the_analysis_claims_only_what_real_values_bear_out(monkeypatch, offset, start, size, signs):
    x, scalars = offset_by(offset, 4, np.int16), (start * signs[0], size * signs[1])
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    text = many_addresses.warmup(x, *scalars).asm["tile"]
    with ir_scope():
        module = ir.Module.parse(text)
        set_options(module, replace(options_of(module), natural_arguments=min(scalars) >= 0))
        simplify(module)
        facts, values = Contiguity(module), enumerate(values_in(kernel_of(module)))
        claims = {n: (facts[value], value.get_name()) for n, value in values if is_checked(value)}
        text = str(module)
    checked = []

    def observe(number, contents):
        if number in claims:
            assert_true_of(claims[number][0], contents, claims[number][1])
            checked.extend(claims[number][0].axes)

    memory = GlobalMemory({"x": x})
    interpret(text, (3, 1, 1), [memory.address("x"), *scalars], memory, observe)
    assert all(max(claimed) >= 8 for claimed in zip(*checked)), "the analysis should find something of each kind"


@pytest.mark.parametrize("span, loads", [(48, 2), (12, 3), (7, 9)])
def test_an_element_that_neighbours_share_is_loaded_once(backend, span, loads):
    @tilec.jit
    def add_by_channel(x, bias, out, size, span):
        at = tl.arange(0, 1024)
        tl.store(out + at, tl.load(x + at, at < size) + tl.load(bias + at // span % 5, at < size, -1), at < size)

    x, bias, out = np.arange(1008, dtype=np.int16), np.arange(5, dtype=np.int16) * 2000, np.zeros(1008, np.int16)
    compiled = add_by_channel[(1,)](x, bias, out, 1008, span)
    assert_equal(out, x + bias[x // span % 5])
    if backend != "interp":
        assert compiled.asm["ptx"].count("ld.global") == loads


@pytest.mark.parametrize("pitch", [32, 48, 16, 2])
def test_a_halved_pitch_is_only_half_as_aligned(backend, pitch):
    @tilec.jit
    def gather(x, out, pitch):
        rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :]
        places = (rows * (pitch // 2), rows * (pitch >> 2), rows * (pitch // 3))
        tl.store(out + rows * 32 + columns, sum([tl.load(x + place + columns) for place in places]))

    x, out = (np.arange(4096) % 41).astype(np.int8), np.zeros((64, 32), np.int8)
    gather[(1,)](x, out, pitch)
    assert_equal(out, sum(x[np.arange(64)[:, None] * (pitch // part) + np.arange(32)] for part in (2, 4, 3)))
