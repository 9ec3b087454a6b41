"""mma.sync and wgmma on small integers, compared exactly. Operands are laid out here, element by element."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

DTYPES = {"f16": np.float16, "bf16": bfloat16, "tf32": np.float32, "e4m3": float8_e4m3fn, "e5m2": float8_e5m2}
DTYPES |= {"s8": np.int8, "f32": np.float32, "f64": np.float64, "s32": np.int32}


def a_fragments(a):
    """[register, thread, element] for rows that are dealt out to warps 16 at a time."""
    per, rows = max(4 // a.itemsize, 1), min(len(a), 16)
    out = np.zeros((a.shape[1] * rows // 32 // per, 32 * len(a) // rows, per), a.dtype)
    for register, thread, i in np.ndindex(out.shape):
        row = thread // 32 * 16 + thread % 32 // 4 + 8 * (register % 2)
        out[register, thread, i] = a[row, (register // 2 * 4 + thread % 4) * per + i]
    return out


def b_fragments(b):
    per = max(4 // b.itemsize, 1)
    out = np.zeros((len(b) // 4 // per, 32, per), b.dtype)
    for register, lane, i in np.ndindex(out.shape):
        out[register, lane, i] = b[(register * 4 + lane % 4) * per + i, lane // 4]
    return out


def c_fragments(c):
    per, rows = max(4 // c.itemsize, 1), min(len(c), 16)
    out = np.zeros((c.shape[1] * rows // 32 // per, 32 * len(c) // rows, per), c.dtype)
    for register, thread, i in np.ndindex(out.shape):
        n = register * per + i
        row = thread // 32 * 16 + thread % 32 // 4 + 8 * (n // 2 % 2)
        out[register, thread, i] = c[row, n // 4 * 8 + thread % 4 * 2 + n % 2]
    return out


def load_registers(name, fragments, kind):
    """Loads `%name0`, `%name1` and so on, and returns the text and the names."""
    count, threads = fragments.shape[:2]
    lines = [
        f"%i_{name}{i} = arith.addi %tid, %c{i * threads} : i32 %{name}_{i} = get %{name}[%i_{name}{i}] : {kind}"
        for i in range(count)
    ]
    return "\n".join(lines), [f"%{name}_{i}" for i in range(count)]


def struct(kind, count):
    return f"!llvm.struct<({', '.join([kind] * count)})>"


def unpack(name, kind, count):
    return " ".join(f"%{name}_{i} = llvm.extractvalue %{name}[{i}] : {struct(kind, count)}" for i in range(count))


def store_registers(name, kind, count):
    return " ".join(f"put %{name}_{i}, %out[%i_c{i}] : {kind}" for i in range(count))


def braces(start, count):
    return "{" + ", ".join(f"${start + i}" for i in range(count)) + "}"


def small_integers(rng, shape, name):
    return rng.integers(-3, 4, shape).astype(DTYPES[name])


def product(a, b, c):
    return (a.astype(float) @ b.astype(float) + c.astype(float)).astype(c.dtype)


@pytest.mark.parametrize(
    ("shape", "operand", "result"),
    [
        ("m16n8k16", "f16", "f32"),
        ("m16n8k16", "f16", "f16"),
        ("m16n8k16", "bf16", "f32"),
        ("m16n8k8", "tf32", "f32"),
        ("m16n8k32", "s8", "s32"),
        ("m16n8k32", "e4m3", "f32"),
        ("m8n8k4", "f64", "f64"),
    ],
)
def test_mma_sync(run, rng, shape, operand, result):
    m, n, k = map(int, re.findall(r"\d+", shape))
    a, b, c = (small_integers(rng, *x) for x in (((m, k), operand), ((k, n), operand), ((m, n), result)))
    expected = c_fragments(product(a, b, c))
    if operand == "tf32":
        a.view(np.int32)[a != 0] |= 0x1FFF
    arrays = {"a": a_fragments(a), "b": b_fragments(b), "c": c_fragments(c)}
    kind, letter = ("f64", "d") if operand == "f64" else ("i32", "r")
    loads, (in_a, in_b, in_c) = zip(*(load_registers(name, x, kind) for name, x in arrays.items()))
    inputs, count = in_a + in_b + in_c, len(in_c)
    registers = [braces(0, count), braces(count, len(in_a)), braces(count + len(in_a), len(in_b))]
    registers.append(braces(len(inputs), count))
    body = f"""{" ".join(loads)}
        %d = llvm.inline_asm
            "mma.sync.aligned.{shape}.row.col.{result}.{operand}.{operand}.{result} {", ".join(registers)};",
            "{",".join([f"={letter}"] * count + [letter] * len(inputs))}" {", ".join(inputs)}
            : ({", ".join([kind] * len(inputs))}) -> {struct(kind, count)}
        {unpack("d", kind, count)} {store_registers("d", kind, count)}"""
    out = np.zeros_like(expected)
    run(body, out=out, **arrays)
    assert (out == expected).all()


def shared_image(matrix, swizzle, k_major):
    """The bytes of an [M or N, K] operand, and its descriptor without the address.

    The matrix is cut into slabs as wide as the swizzle along its contiguous dimension, as TMA would deliver it.
    """
    stored = np.ascontiguousarray(matrix if k_major else matrix.T).view(np.uint8)
    width, image = swizzle or 16, np.zeros(8192, np.uint8)
    slab = len(stored) * width
    for row, byte in np.ndindex(stored.shape):
        plain = byte // width * slab + row * width + byte % width
        image[plain ^ plain // 128 % (width // 16) * 16] = stored[row, byte]
    leading, stride = (slab, 8 * width) if swizzle or k_major else (8 * width, slab)
    return image, leading // 16 << 16 | stride // 16 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62


FENCE_PROXY = "nvvm.fence.proxy {kind = #nvvm.proxy_kind<async.shared>, space = #nvvm.shared_space<cta>}"


class Wgmma:
    """One m64n64 wgmma, in parts that a test may change."""

    def __init__(self, rng, operand="f16", result="f32", swizzle=128, k_major=True, a_in_registers=False):
        k = 32 // np.dtype(DTYPES[operand]).itemsize
        self.a, self.b = small_integers(rng, (64, k), operand), small_integers(rng, (k, 64), operand)
        self.c = small_integers(rng, (64, 64), result)
        (image_a, self.descriptor_a), (image_b, self.descriptor_b) = (
            shared_image(x, swizzle, k_major) for x in (self.a, self.b.T)
        )
        self.arrays = {"image": np.concatenate([image_a, image_b]), "a": a_fragments(self.a), "c": c_fragments(self.c)}
        self.arrays |= {"out": np.zeros_like(self.arrays["c"]), "keep": 1, "threads": 128}
        self.name = f"wgmma.mma_async.sync.aligned.m64n64k{k}.{result}.{operand}.{operand}"
        self.kind = "f32" if result == "f32" else "i32"
        self.a_in_registers = a_in_registers
        self.immediates = "" if operand == "s8" else ", 1, 1"
        if k == 16:
            self.immediates += f", {int(not k_major)}" * (1 if a_in_registers else 2)

    def body(self, publish=f"{FENCE_PROXY} nvvm.barrier0", fence="nvvm.wgmma.fence.aligned", between="", pending=0):
        kind, count = self.kind, len(self.arrays["c"])
        load_a, in_a = load_registers("a", self.arrays["a"], "i32")
        load_c, in_c = load_registers("c", self.arrays["c"], kind)
        tied = ",".join(["=f" if kind == "f32" else "=r"] * count + [str(i) for i in range(count)])
        kinds, first = ", ".join([kind] * count), 2 * count
        a = braces(first + 3, 4) if self.a_in_registers else f"${first + 2}"
        instruction = f"{self.name} {braces(0, count)}, {a}, ${first + 1}, p{self.immediates}"
        return f"""
            scf.for %i = %tid to %c1024 step %c128 : i32 {{
              %chunk = get %image[%i] : vector<4xi32>
              put %chunk, %smem[%i] : vector<4xi32>
            }}
            {publish}
            {load_a} {load_c}
            %start = llvm.ptrtoint %smem : !llvm.ptr<3> to i64
            %sixteen = arith.constant 16 : i64
            %base = arith.divui %start, %sixteen : i64
            %bits_a = arith.constant {self.descriptor_a} : i64
            %bits_b = arith.constant {self.descriptor_b + 512} : i64
            %descriptor_a = arith.addi %base, %bits_a : i64
            %descriptor_b = arith.addi %base, %bits_b : i64
            {fence}
            %d = llvm.inline_asm has_side_effects "{{ .reg .pred p; setp.ne.b32 p, ${first}, 0; {instruction}; }}",
                "{tied},r,l,l,r,r,r,r" {", ".join(in_c)}, %keep, %descriptor_b, %descriptor_a, {", ".join(in_a)}
                : ({kinds}, i32, i64, i64, i32, i32, i32, i32) -> {struct(kind, count)}
            nvvm.wgmma.commit.group.sync.aligned
            {unpack("d", kind, count)}
            {between}
            %e = llvm.inline_asm has_side_effects "wgmma.wait_group.sync.aligned {pending};", "{tied}"
                {", ".join(f"%d_{i}" for i in range(count))} : ({kinds}) -> {struct(kind, count)}
            {unpack("e", kind, count)} {store_registers("e", kind, count)}"""

    def is_right(self):
        return (self.arrays["out"] == c_fragments(product(self.a, self.b, self.c * self.arrays["keep"]))).all()


@pytest.mark.parametrize("k_major", [True, False])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_wgmma_layouts(run, rng, swizzle, k_major):
    case = Wgmma(rng, swizzle=swizzle, k_major=k_major)
    run(case.body(), **case.arrays)
    assert case.is_right()


@pytest.mark.parametrize("a_in_registers", [False, True])
@pytest.mark.parametrize("types", ["bf16 f32", "f16 f16", "tf32 f32", "e4m3 f32", "e5m2 f16", "s8 s32"])
def test_wgmma_types(run, rng, types, a_in_registers):
    case = Wgmma(rng, *types.split(), a_in_registers=a_in_registers)
    run(case.body(), **case.arrays)
    assert case.is_right()


def test_wgmma_can_ignore_its_accumulator(run, rng):
    case = Wgmma(rng)
    case.arrays["keep"] = 0
    case.arrays["c"][:] = np.nan
    run(case.body(), **case.arrays)
    assert case.is_right()


def test_a_spoiled_swizzle_shows(run, rng):
    case = Wgmma(rng, swizzle=128)
    case.descriptor_b ^= 3 << 62
    run(case.body(), **case.arrays)
    assert not case.is_right()


@pytest.mark.parametrize("seed", range(3))
def test_one_thread_may_release_the_operands_after_the_wait(run, rng, seed):
    case = Wgmma(rng)
    release = "%first = arith.cmpi eq, %tid, %c0 : i32 scf.if %first { put %c0, %smem[%c0] : i32 }"
    # Writing in place makes the warps run apart.
    case.arrays["out"] = case.arrays["c"]
    run(f"{case.body()}\n{release}", options={"seed": seed}, **case.arrays)
    assert case.is_right()


def test_the_reader_may_make_the_proxy_fence(run, rng):
    case = Wgmma(rng)
    run(case.body(publish=f"nvvm.barrier0 {FENCE_PROXY}"), **case.arrays)
    assert case.is_right()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"publish": "nvvm.barrier0"}, "no proxy fence between the write"),
        ({"publish": FENCE_PROXY}, "race in shared memory|nothing wrote"),
        ({"fence": ""}, "no wgmma.fence"),
        ({"pending": 1}, "accumulator is read before"),
        ({"between": "%early = arith.addf %d_3, %c_0 : f32 // here"}, "accumulator is read before"),
        ({"between": "nvvm.barrier0 put %c0, %smem[%c0] : i32 // here"}, "not ordered after the wgmma"),
    ],
)
def test_wgmma_faults(run, rng, change, message):
    case = Wgmma(rng)
    run.fault(message, case.body(**change), **case.arrays)
