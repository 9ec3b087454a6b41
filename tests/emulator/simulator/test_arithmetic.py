"""Scalar ops, intrinsics and inline PTX against Python's own arithmetic, on both lanes and uniform values."""

import math
import operator

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

NAMES = {"int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64", "bfloat16": "bf16"}
NAMES |= {"float16": "f16", "float32": "f32", "float64": "f64"}


@pytest.fixture
def apply(run):
    """Evaluates `%r` from `%a`, `%b`, `%c`, once with a row in each lane and once with a row in each block."""

    def evaluate(text, result_type, *columns, preamble=""):
        count, results = len(columns[0]), []
        arrays = {f"in_{name}": column for name, column in zip("abc", columns)}
        loads = "\n".join(f"%{name[-1]} = get %{name}[%i] : {NAMES[x.dtype.name]}" for name, x in arrays.items())
        for index, blocks in (("%tid", 1), ("%block", count)):
            results.append(np.zeros(count, result_type))
            body = f"%i = arith.remui {index}, %c{count} : i32\n{loads}\n{text}\n"
            body += f"put %r, %out[%i] : {NAMES[results[-1].dtype.name]}"
            run(body, threads=64, blocks=blocks, preamble=preamble, out=results[-1], **arrays)
        np.testing.assert_array_equal(*(x.astype(np.float64) if x.dtype == bfloat16 else x for x in results))
        return results[0]

    return evaluate


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


SIGNED_OPS = {
    "addi": operator.add,
    "muli": operator.mul,
    "divsi": truncated,
    "remsi": lambda a, b: a - truncated(a, b) * b,
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "minsi": min,
}
UNSIGNED_OPS = {"divui": operator.floordiv, "remui": operator.mod, "maxui": max, "ceildivui": lambda a, b: -(-a // b)}


@pytest.mark.parametrize("bits", [8, 32, 64])
@pytest.mark.parametrize("name", [*SIGNED_OPS, *UNSIGNED_OPS])
def test_integer_ops(apply, name, bits):
    edges = [-(2 ** (bits - 1)), -7, -1, 2, 2 ** (bits - 1) - 1]
    pairs = [(a, b) for a in edges for b in edges]
    result = apply(f"%r = arith.{name} %a, %b : i{bits}", f"i{bits // 8}", *np.array(pairs, f"i{bits // 8}").T.copy())
    if name in UNSIGNED_OPS:
        pairs = [(a % 2**bits, b % 2**bits) for a, b in pairs]
    expected = [(SIGNED_OPS | UNSIGNED_OPS)[name](a, b) % 2**bits for a, b in pairs]
    assert result.view(f"u{bits // 8}").tolist() == expected


def i32(*values):
    return np.array(values, np.int64).astype(np.int32)


def f32(*values):
    return np.array(values, np.float32)


def test_undefined_results_spare_the_other_lanes(apply):
    text = "%q = arith.divsi %a, %b : i32\n%s = arith.shli %q, %c : i32\n%r = arith.remui %s, %a : i32"
    assert apply(text, np.int32, i32(0, 5, 7), i32(0, 1, 2), i32(99, -3, 2))[2] == 5


def intrinsic(name, inputs, output):
    operands = ", ".join(["%a", "%b", "%c"][: inputs.count(",") + 1])
    return f'%r = llvm.call_intrinsic "llvm.{name}"({operands}) : ({inputs}) -> {output}'


def ptx(text, inputs, output):
    letters = [{"i16": "h", "i32": "r", "i64": "l", "f32": "f"}[name] for name in [output, *inputs.split(", ")]]
    operands = ", ".join(["%a", "%b", "%c"][: len(letters) - 1])
    return f'%r = llvm.inline_asm "{text}", "={",".join(letters)}" {operands} : ({inputs}) -> {output}'


NAN, INF = math.nan, math.inf
CASES = [
    ("%r = arith.shrui %a, %b : i32", [i32(-1, 64), i32(28, 3)], i32(15, 8)),
    ("%l, %r = arith.mului_extended %a, %b : i32", [i32(-1, 1 << 16), i32(-1, 1 << 17)], i32(-2, 2)),
    ("%l, %r = arith.mulsi_extended %a, %a : i64", [np.array([-(2**40), 3])], np.array([2**16, 0])),
    ("%t = arith.trunci %a : i32 to i1\n%s = arith.addi %t, %t : i1\n%r = arith.extui %s : i1 to i32",
     [i32(1)], i32(0)),
    ("%t = arith.cmpi ult, %a, %b : i32\n%r = arith.extsi %t : i1 to i32", [i32(-1, 1), i32(1, -1)], i32(0, -1)),
    ("%t = arith.cmpf ult, %a, %b : f32\n%r = arith.uitofp %t : i1 to f32", [f32(NAN, 2), f32(1, 1)], f32(1, 0)),
    ("%r = arith.maxnumf %a, %b : f32", [f32(NAN, -0.0, 0.0), f32(1, 0.0, -0.0)], f32(1, 0, 0)),
    ("%r = arith.minimumf %a, %b : f32", [f32(NAN, -0.0, 0.0), f32(1, 0.0, -0.0)], f32(NAN, -0.0, -0.0)),
    ("%r = arith.mulf %a, %a : bf16", [np.array([1 + 2**-7], bfloat16)], np.array([1 + 2**-6], bfloat16)),
    ("%r = arith.truncf %a : f64 to bf16", [np.array([1 + 2**-8 + 2**-40])], np.array([1 + 2**-7], bfloat16)),
    ("%r = arith.uitofp %a : i32 to f32", [i32(-1)], f32(2**32)),
    ("%r = llvm.intr.fma(%a, %a, %b) : (f32, f32, f32) -> f32", [f32(1 + 2**-12), f32(-1 - 2**-11)], f32(2**-24)),
    ("%r = llvm.intr.roundeven(%a) : (f32) -> f32", [f32(0.5, 1.5, -2.5)], f32(0, 2, -2)),
    ('%r = "llvm.intr.ctlz"(%a) {is_zero_poison = false} : (i32) -> i32', [i32(0, 1, -1)], i32(32, 31, 0)),
    ("%r = llvm.intr.ctpop(%a) : (i32) -> i32", [i32(-1, 5)], i32(32, 2)),
    (intrinsic("fptosi.sat", "f32", "i32"), [f32(NAN, 1e20, -INF, -1.9)], i32(0, 2**31 - 1, -(2**31), -1)),
    (intrinsic("fptoui.sat.i8.f32", "f32", "i8"), [f32(-4, 300, 7.5)], np.array([0, -1, 7], np.int8)),
    (intrinsic("nvvm.ex2.approx.ftz.f32", "f32", "f32"), [f32(3, -130)], f32(8, 0)),
    (intrinsic("nvvm.div.full", "f32, f32", "f32"), [f32(3), f32(-2)], f32(-1.5)),
    (intrinsic("nvvm.f2tf32.rna", "f32", "i32"), [f32(1 + 2**-11, INF)], f32(1 + 2**-10, INF).view(np.int32)),
    (intrinsic("nvvm.ff.to.e4m3x2.rn", "f32, f32", "i16"), [f32(1e9), f32(1)], np.array([0x7E38], np.int16)),
    (intrinsic("nvvm.prmt", "i32, i32, i32", "i32"), [i32(0x3322F100), i32(0x77665544), i32(0x9472)], i32(0xFF447722)),
    (ptx("{ .reg .pred p; setp.lt.u32 p, $1, 4; selp.b32 $0, $1, -9, p; }", "i32", "i32"), [i32(3, -1)], i32(3, -9)),
    (ptx("{ .reg .pred p; mov.b32 $0, 7; setp.ne.b32 p, $1, 0; @!p neg.s32 $0, $0; }", "i32", "i32"),
     [i32(0, 1)], i32(-7, 7)),
    (ptx("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $1; mov.b32 $0, {hi, lo}; }", "i32", "i32"),
     [i32(0x1FFFF)], i32(0xFFFF0001)),
    (ptx("shf.l.wrap.b32 $0, $1, $2, 36;", "i32, i32", "i32"), [i32(0xA0000000), i32(1)], i32(0x1A)),
    (ptx("lop3.b32 $0, $1, $2, $3, 0xea;", "i32, i32, i32", "i32"), [i32(12), i32(10), i32(1)], i32(9)),
    (ptx("bfe.s32 $0, $1, 4, 4;", "i32", "i32"), [i32(0xF70, 0x0E0)], i32(7, -2)),
    (ptx("shr.u32 $0, $1, $2;", "i32, i32", "i32"), [i32(-1, -1), i32(31, 40)], i32(1, 0)),
    (ptx("mul.hi.u32 $0, $1, $1;", "i32", "i32"), [i32(-1)], i32(-2)),
    (ptx("mul.wide.s32 $0, $1, $1;", "i32", "i64"), [i32(-(2**20))], np.array([2**40])),
    (ptx("fma.rn.sat.f32 $0, $1, 0f40000000, 0.25;", "f32", "f32"), [f32(0.25, 4)], f32(0.75, 1)),
    (ptx("add.f16x2 $0, $1, $1;", "i32", "i32"), [i32(0x3C00C000)], i32(0x4000C400)),
    (ptx("cvt.rni.sat.s8.f32 $0, $1;", "f32", "i32"), [f32(-2.5, 900)], i32(-2, 127)),
    (ptx("cvt.rz.f16.f32 $0, $1;", "f32", "i16"), [f32(1.0009, 1e9)], np.array([0x3C00, 0x7BFF], np.int16)),
    (ptx("cvt.rn.bf16x2.f32 $0, $1, $2;", "f32, f32", "i32"), [f32(1), f32(-2)], i32(0x3F80C000)),
    (ptx("cvt.rn.f32.u32 $0, $1;", "i32", "f32"), [i32(-1)], f32(2**32)),
]  # fmt: skip


@pytest.mark.parametrize(("text", "inputs", "expected"), CASES, ids=[case[0][5:60] for case in CASES])
def test_known_results(apply, text, inputs, expected):
    assert apply(text, expected.dtype, *inputs).tobytes() == expected.tobytes()


def test_fp8_pairs_widen_in_order(apply):
    text = """%v = llvm.call_intrinsic "llvm.nvvm.e4m3x2.to.f16x2.rn"(%a) : (i16) -> vector<2xf16>
              %r = llvm.bitcast %v : vector<2xf16> to i32"""
    packed = np.array([1.5, -448, 2**-9, 0], float8_e4m3fn).view(np.int16)
    assert apply(text, np.int32, packed).view(np.float16).tolist() == [1.5, -448, 2**-9, 0]


def test_libdevice(apply):
    text, preamble = "%r = llvm.call @__nv_erff(%a) : (f32) -> f32", "llvm.func @__nv_erff(f32) -> f32"
    assert apply(text, np.float32, f32(0.5), preamble=preamble)[0] == pytest.approx(math.erf(0.5))


def test_vectors(run):
    x, out = np.arange(128, dtype=np.float16), np.zeros(128, np.float16)
    body = """
        %v = get %x[%tid] : vector<4xf16>
        %scale = arith.constant dense<[1.0, 2.0, -1.0, 0.5]> : vector<4xf16>
        %w = arith.mulf %v, %scale : vector<4xf16>
        %s = llvm.shufflevector %w, %v [3, 2, 5, 0] : vector<4xf16>
        %i = arith.remui %tid, %c4 : i32
        %e = llvm.extractelement %v[%i : i32] : vector<4xf16>
        %r = llvm.insertelement %e, %s[%c3 : i32] : vector<4xf16>
        put %r, %out[%tid] : vector<4xf16>"""
    run(body, x=x, out=out)
    v, lane = x.reshape(32, 4), np.arange(32)
    assert (out.reshape(32, 4).T == [v[:, 3] / 2, -v[:, 2], v[:, 1], v[lane, lane % 4]]).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%r = llvm.intr.bswap(%tid) : (i32) -> i32", "cannot run the op llvm.intr.bswap"),
        (
            '%r = llvm.inline_asm "sad.s32 $0, $1, 1, 2;", "=r,r" %tid : (i32) -> i32',
            "PTX `sad.s32 .* this instruction",
        ),
        ('%r = llvm.inline_asm "add.cc.s32 $0, $1, 1;", "=r,r" %tid : (i32) -> i32', "the modifier .cc"),
        ('%r = llvm.inline_asm "add.s32 $0, $1;", "=r,r" %tid : (i32) -> i32', "this form"),
        ('%r = llvm.inline_asm "add.s32 $0, $1, x;", "=r,r" %tid : (i32) -> i32', "the value of x"),
        ('llvm.inline_asm "L: bra L;", "" : () -> ()', "loops back to L"),
        ('%r = llvm.call_intrinsic "llvm.nvvm.mul24.i"(%tid, %tid) : (i32, i32) -> i32', "intrinsic llvm.nvvm.mul24.i"),
    ],
)
def test_what_it_cannot_run_is_a_located_error(run, line, message):
    run.fault(message, f"{line} // here")
