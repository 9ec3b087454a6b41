"""What a parameter's annotation does to its argument."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.runtime.launch.annotations import annotated_type
from tilec.runtime.launch.launchable import Launchable

TYPES = {
    tl.float32: [float, "float", "'float'", np.float32, "tl.float32", "fp32"],
    tl.int32: [int, "int", "int32_t", "i32"],
    tl.int1: [bool, "bool", np.bool_, "tl.int1", "u1", "uint1"],
    tl.float64: ["double", np.float64, "triton.language.float64", tl.float64],
    tl.float16: ["half"],
    tl.uint64: ["uint64_t", np.uint64],
    tl.pointer_type(tl.float16): ["*fp16", "const half*", "tl.float16*", tl.pointer_type(tl.float16)],
    None: [str, "torch.Tensor", np.ndarray, "int | None", int | None, "list[int]", "*Shape", tl.tensor, tl.const],
}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_spellings(dtype):
    assert [annotated_type(each) for each in TYPES[dtype]] == [dtype] * len(TYPES[dtype])


def typed_source(out, x: float, n: "int", flag: bool):
    tl.static_assert(x.dtype == tl.float32 and n.dtype == tl.int32 and flag.dtype == tl.int1)
    tl.store(out, x * x)
    tl.store(out + 1, n + n)
    tl.store(out + 2, flag)


CALLS = [((2**20, True, 2), [2**40, 2, 1]), ((1, 7, 0), [1, 14, 0]), ((True, False, 0.5), [1, 0, 1])]


def test_numbers_take_the_annotated_type(backend):
    kernel, out = tilec.jit(typed_source), np.zeros(3)
    for numbers, expected in CALLS:
        kernel[(1,)](out, *numbers)
        assert out.tolist() == expected


def test_a_warm_launch_converts_and_refuses_alike(fake_gpu, monkeypatch):
    kernel, out = tilec.jit(typed_source), tilec.empty(3, np.float64)
    for numbers, _ in CALLS * 3:
        kernel[(1,)](out, *numbers)
    for numbers, message in [
        ((1, 2**64, 0), "'n' is 18446744073709551616, which does not fit"),
        ((1, 2.0, 0), "'n' is 2.0"),
        ((10**400, 7, 0), "'x' is too large for a float"),
    ]:
        with pytest.raises(tilec.LaunchError, match=message):
            kernel[(1,)](out, *numbers)
    monkeypatch.setattr(Launchable, "_launch_generally", None)
    for numbers, expected in CALLS:
        kernel[(1,)](out, *numbers)
        assert np.asarray(out).tolist() == expected


def test_an_int_widens_only_if_it_must(backend):
    @tilec.jit
    def double(out, n: int):
        tl.store(out, n * 2)

    out = np.zeros(1, np.int64)
    for n, expected in [(2**30, -(2**31)), (2**31, 2**32), (np.int64(2**30), -(2**31)), (True, 2)]:
        double[(1,)](out, n)
        assert out[0] == expected


def pointers_source(out, x: tl.pointer_type(tl.int16)):
    tl.store(out + tl.arange(0, 2), tl.load(x + tl.arange(0, 2)))


def test_a_pointer_annotation_gives_an_array_its_type(backend):
    out = np.zeros(2, np.int32)
    tilec.jit(pointers_source)[(1,)](out, np.array([0x0005_0003], np.int32))
    assert out.tolist() == [3, 5]


def test_an_address_may_stand_for_a_pointer_and_is_assumed_to_overlap(fake_gpu):
    kernel, out, x = tilec.jit(pointers_source), tilec.empty(2, np.int32), tilec.to_device(np.int16([3, 5]))
    for _ in range(3):
        options = kernel[(1,)](out, x.address).options
    assert np.asarray(out).tolist() == [3, 5] and options.aliased and options.wide_offsets
    for wrong in (x.address + 1, -2, 2.0):
        with pytest.raises(tilec.LaunchError, match="'x' is .* not the address of an array of int16"):
            kernel[(1,)](out, wrong)
