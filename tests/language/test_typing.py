"""The type of each kind of operation. Where Triton 3.6 accepts the expression, the expected type is Triton's."""

import numpy as np
import pytest

import tilec.language as tl
from tilec import dtypes
from tilec.signature import Constant

TILES = {
    name: np.zeros(4, dtypes.from_name(name).numpy) for name in "i1 i8 u8 i32 u32 i64 u64 f16 bf16 f32 f64".split()
}
TILES |= {"e4": np.zeros(4, tl.float8e4nv.numpy), "e5": np.zeros(4, tl.float8e5.numpy)}

RULES = {
    "fp16": ["f16 + bf16", "f16 * i64", "f16 + 1.5", "tl.sum(f16)", "tl.maximum(f16, 0)", "e4 + e5", "tl.exp(f16)"],
    "bf16": ["bf16 * bf16", "bf16 - 2", "0.5 * bf16", "tl.sum(bf16)", "tl.where(i1, bf16, 0.0)", "libdevice.j0(bf16)"],
    "fp32": [
        "bf16 + i32", "f16 / f16", "bf16 % 2", "i64 / i8", "i32 + 0.5", "tl.maximum(bf16, bf16)", "tl.cumsum(bf16)",
        "tl.max(f16)", "tl.maximum(f16, 0.0)", "1.5", "tl.sqrt(i32)", "tl.softmax(f16)", "libdevice.pow(f32, 2)",
    ],
    "fp64": ["f64 + f16", "f64 / 3", "1e300", "libdevice.pow(f64, 0.5)"],
    "int1": ["i1 & True", "u8 < 300", "~i1", "not i32", "libdevice.isnan(f32)", "i1 and i1"],
    "int8": ["i8 + 1", "i8 * i1", "-i8", "i8 << 1", "tl.abs(i8)"],
    "uint8": ["i8 + u8", "u8 // 2"],
    "int32": ["i1 + 1", "u8 + i32", "tl.sum(i8)", "tl.max(u8)", "tl.argmax(f64, 0)", "-(2**31)", "tl.minimum(i8, 0)"],
    "uint32": ["i32 + u32", "tl.sum(u8)", "tl.sum(i1)", "2**31", "tl.randint(1, i32)"],
    "int64": ["u32 + i64", "2**32", "tl.sum(i8, dtype=tl.int64)"],
    "uint64": ["i64 | u64", "2**63"],
}  # fmt: skip


@pytest.mark.parametrize("expression, expected", [(each, name) for name, group in RULES.items() for each in group])
def test_the_type_of(type_of, expression, expected):
    assert type_of(expression, **TILES)[0] == tl.dtype(expected)


def test_a_number_is_weak_until_it_is_assigned(type_of):
    assert type_of("f16 * HALF", f16=TILES["f16"], HALF=tl.constexpr(0.5))[0] == tl.float16
    assert type_of("f16 * (half := 0.5)", f16=TILES["f16"])[0] == tl.float32


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_each_type_has_a_name_in_numpy_and_a_width(dtype):
    assert dtypes.from_numpy(dtype.numpy) == dtypes.from_name(dtype.name) == dtypes.from_name(dtype.numpy.name) == dtype
    assert dtype.itemsize == dtype.numpy.itemsize and dtype.is_floating() != dtype.is_int()
    assert getattr(dtype, f"is_{dtype.name}")()


def test_constants_are_equal_by_type_and_bits():
    values = [1, True, 1.0, 0.0, -0.0, None, "1", (1,), (True,), tl.int32, tl.uint32, float("nan"), {"a": [1]}]
    assert len({*map(Constant, values), *map(Constant, values)}) == len(values)


def test_a_wrapped_constant_acts_like_its_value_on_the_host():
    size = tl.constexpr(6)
    assert (size * 2, 20 // size, size == 6, [0] * size, size.value) == (12, 3, True, [0] * 6, 6)


def test_every_public_function_is_documented():
    public = [getattr(module, name) for module in (tl, tl.extra.libdevice, tl.extra.cuda) for name in module.__all__]
    assert [each for each in public if callable(each) and not each.__doc__] == []


def test_what_a_type_says_of_itself(type_of):
    facts = (
        "x.dtype.kind() == tl.dtype.KIND.INTEGRAL, x.dtype.int_signedness == tl.dtype.SIGNEDNESS.UNSIGNED, "
        "(x, N).type.types == (x.type, tl.constexpr_type(3)), x.type.with_element_ty(tl.int64).nbytes == 32"
    )
    assert type_of(f"tl.zeros((sum(({facts})),), tl.int8)", x=np.zeros(4, np.uint8), N=3)[1] == (4,)
