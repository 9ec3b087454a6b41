"""Binding arguments, specialising on them, and refusing bad ones."""

import pickle
import sys
import threading

import numpy as np
import pytest

import tilec
import tilec.language as tl

pytestmark = pytest.mark.usefixtures("interpreter")
STEP = 1


@tilec.jit
def put(out, value):
    tl.store(out, value)


@tilec.jit
def shift(x, out, n, by=2, *, BLOCK: tl.constexpr = 16):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + by, mask=i < n)


def ones(count=32, dtype=np.int32):
    storage = np.ones(count + 16, dtype)
    return storage[-storage.ctypes.data % 16 // storage.itemsize :][:count]


def test_keywords_defaults_and_a_grid_function(backend):
    x, out = np.arange(40, dtype=np.int32), np.zeros(40, np.int32)
    shift[lambda meta: (tilec.cdiv(meta["n"], meta["BLOCK"]),)](x, n=40, out=out)
    assert np.array_equal(out, x + 2)
    shift[[np.int64(5)]](x, out, np.int32(40), -1, BLOCK=8, num_warps=1)
    assert np.array_equal(out, x - 1)


@pytest.mark.parametrize("value", [1, 0, -5, 2**31, -(2**63), 2**64 - 1, True, 0.5, np.float16(3), np.uint8(200)])
def test_scalars_arrive(backend, value):
    out = np.zeros(1, np.uint64 if int(value) >= 2**63 else np.float64)
    put[(1,)](out, value)
    assert out[0] == value


def test_integers_specialise_on_one_on_powers_of_two_and_on_width():
    classes = [
        (1,),
        (3, -7, 2**31 - 1),
        (2, 6),
        (4, -12),
        (8, 24),
        (0, 16, 4096),
        (2**31, 2**40),
        (2**63,),
        (True,),
        (1.0,),
    ]
    compiled = [{put.warmup(np.float64, value) for value in values} for values in classes]
    assert [len(variants) for variants in compiled] == [1] * len(classes)
    assert len(set.union(*compiled)) == len(classes)


def test_the_quick_keys_of_a_launch_agree_with_warmup():
    out = ones(8, np.float32)
    for value in (*range(-17, 34), 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, True, 1.0):
        for skip in range(5):
            assert put[(1,)](out[skip:], value) is put.warmup(out[skip:], value)
    assert len({put.warmup(out[skip:], 3) for skip in range(5)}) == 3


def test_do_not_specialize():
    loose = tilec.jit(do_not_specialize=["value"], do_not_specialize_on_alignment=[0])(put.fn)
    out = ones()
    assert len({loose[(1,)](out[value:], value) for value in (0, 1, 2, 16)}) == 1
    assert out[[0, 1, 2, 16]].tolist() == [0, 1, 2, 16]


def test_constants_differ_by_type_and_bits():
    @tilec.jit
    def keep(out, VALUE: tl.constexpr):
        tl.store(out, VALUE)

    out = np.zeros(1, np.float32)
    assert len({keep[(1,)](out, value) for value in (1, True, 1.0, 0.0, -0.0, 1, -0.0)}) == 5
    assert np.signbit(out[0])


def test_none_and_tuples(backend):
    @tilec.jit
    def add_up(out, pair, extra):
        total = tl.load(pair[0]) + pair[1][0] + pair[1][1]
        if extra is not None:
            total += tl.load(extra)
        tl.store(out, total)

    out = ones(2)
    add_up[(1,)](out, (ones(), (1, 10)), None)
    add_up[(1,)](out[1:], (ones(), (5, 1)), ones())
    assert out.tolist() == [12, 8]


def test_a_descriptor_from_the_host(backend):
    @tilec.jit
    def corner(source, out):
        tl.store(out + tl.arange(0, 2)[:, None] * 8 + tl.arange(0, 8)[None, :], source.load([2, 4]))

    x, out = np.arange(24, dtype=np.int32).reshape(3, 8), np.ones((2, 8), np.int32)
    corner[(1,)](tilec.TensorDescriptor.from_tensor(x, [2, 8]), out)
    assert out.tolist() == [[20, 21, 22, 23, 0, 0, 0, 0], [0] * 8]


def test_only_an_overlap_with_a_written_array_is_aliasing():
    @tilec.jit
    def add(x, y, out):
        tl.store(out, tl.load(x) + tl.load(y))

    x = ones()
    assert not add[(1,)](x, x, ones()).options.aliased
    assert not add[(1,)](x[:4], x[:4], x[4:]).options.aliased
    assert add[(1,)](x[:5], ones(), x[4:]).options.aliased
    assert add[(1,)](x[7::-1], ones(), x[:1]).options.aliased


def test_an_argument_that_is_never_touched_overlaps_nothing():
    @tilec.jit
    def copy(x, optional, out, IS_GIVEN: tl.constexpr):
        tl.store(out, tl.load(optional if IS_GIVEN else x))

    out = ones()
    assert not copy[(1,)](ones(), out, out, False).options.aliased
    assert copy[(1,)](ones(), out, out, True).options.aliased


def test_a_huge_array_gets_wide_offsets():
    @tilec.jit
    def mark_row(out, row, stride):
        tl.store(out + row * stride, 7)

    out = np.zeros((5, 2**29), np.int8)  # Pages that are never touched take no memory.
    assert mark_row[(1,)](out, 4, 2**29).options.wide_offsets and out[4, 0] == 7
    assert not mark_row[(1,)](out[:3], 2, 2**29).options.wide_offsets


def test_a_changed_global_recompiles_even_behind_a_helper_argument(monkeypatch):
    @tilec.jit
    def step():
        return STEP

    @tilec.jit
    def call(out, HELPER: tl.constexpr):
        tl.store(out, HELPER())

    out, variants = ones(1), []
    for value in (1, 5, 1):
        monkeypatch.setitem(globals(), "STEP", value)
        variants.append(call[(1,)](out, step))
        assert out[0] == value
    assert variants[0] is variants[2] is not variants[1]


def test_options_tritons_hints_and_a_parameter_that_is_an_option_too():
    @tilec.jit
    def staged(out, num_stages: tl.constexpr, debug):
        tl.store(out, num_stages + debug)

    out = ones(1)
    hints = {"num_ctas": 1, "launch_pdl": True, "maxnreg": None, "extern_libs": {"a": "b"}}
    options = staged[(1,)](out, num_stages=5, debug=2, num_warps=2, tma=False, **hints).options
    assert (out[0], options.num_stages, options.num_warps, options.tma, options.debug) == (7, 5, 2, False, False)


@pytest.mark.parametrize("grid", [(0,), (3, 0), (2**31 - 1, 65535, 0)])
def test_an_empty_grid_does_nothing(backend, grid):
    out = ones(1)
    put[grid](out, 5)
    assert out[0] == 1


@pytest.mark.parametrize("grid", [4, (), (1, 1, 1, 2), (2.0,), None, "1", (-1,), (2**31,), (1, 65536), lambda meta: 1])
def test_a_bad_grid(grid):
    with pytest.raises(tilec.LaunchError, match="the grid"):
        put[grid](ones(), 5)


@pytest.mark.parametrize(
    "arguments, keywords, message",
    [
        ((ones(),), {}, "put.. missing 1 required positional argument: 'value'"),
        ((ones(), 1, 2), {}, "takes 2 positional arguments but 3"),
        ((ones(), 1), {"value": 2}, "multiple values for argument 'value'"),
        ((ones(), 1), {"num_wraps": 2}, "no parameter 'num_wraps'"),
        (([1, 2], 1), {}, "'out' is of type list"),
        ((np.float32, 1), {}, "'out' is of type type"),
        ((ones(), 2**64), {}, "'value' is 18446744073709551616, which does not fit in 64 bits"),
        ((ones(), np.complex64(1)), {}, "'value'.*not a real number"),
        ((np.ones(2, complex), 1), {}, "'out': kernels cannot hold elements of type complex128"),
        ((np.ones(2, ">f4"), 1), {}, "'out': kernels cannot hold"),
        ((ones(9, np.uint8)[1:].view(np.int32), 1), {}, "'out' is not aligned to the 4 bytes"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, keywords, message):
    with pytest.raises(tilec.LaunchError, match=message):
        put[(1,)](*arguments, **keywords)


def test_calling_a_kernel_without_a_grid():
    with pytest.raises(tilec.LaunchError, match=r"put\[grid\]"):
        put(ones(), 1)


@pytest.mark.parametrize("name, value", [("TILEC_BACKEND", "gpu"), ("TILEC_TARGET", "sm_70")])
def test_a_bad_environment_variable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(tilec.Error, match=f"{name} is '{value}'; it must be one of"):
        put[(1,)](ones(), 1)


def test_threads_share_a_kernel():
    fresh, out = tilec.jit(put.fn), np.zeros(8, np.int32)
    threads = [threading.Thread(target=fresh[(1,)], args=(out[index:], index + 1)) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert out.tolist() == list(range(1, 9))


def test_a_type_stands_for_an_ordinary_array():
    options = put.warmup(tl.int32, 5).options
    assert not options.wide_offsets and not options.aliased


def test_variants_can_be_compiled_elsewhere(monkeypatch):
    first, second, out = tilec.jit(put.fn), tilec.jit(put.fn), ones()
    first.warmup(tl.int32, 5)
    second.variants.update(pickle.loads(pickle.dumps(first.variants)))
    monkeypatch.setitem(sys.modules, "tilec.frontend", None)
    second[(1,)](out, 7)
    assert out[0] == 7


def test_the_simulator_profiles_on_request(monkeypatch, capsys):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.setenv("TILEC_SIM_PROFILE", "1")
    assert shift[(2,)](ones(), ones(), 32).profile.total.global_requests >= 4
    assert "test_jit.py" in capsys.readouterr().err


def test_grid_helpers():
    assert [tilec.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert [tilec.next_power_of_2(n) for n in (0, 1, 2, 3, np.int64(1024), 1025)] == [0, 1, 2, 4, 1024, 2048]
