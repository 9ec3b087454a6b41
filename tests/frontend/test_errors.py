"""A mistake in a kernel is reported at its line, in the user's terms."""

import traceback

import pytest

import tilec
import tilec.language as tl

HELPERS = """
def plain(x):
    return x + 1

@tilec.jit
def forever(x):
    return forever(x)

@tilec.jit
def sometimes(x):
    if x > 0:
        return x
    return x, x

@tilec.jit
def noisy(a, b):
    print("a", a)
    return a
"""
ROW = "tl.arange(0, 4)"
MISTAKES = {
    "tl.lod(p)": "did you mean `tl.load`",
    "tl.tanh(n)": "tl.extra.libdevice.tanh",
    "n.astype(tl.int8)": "x.to(dtype)",
    "plane(n)": "did you mean `plain`",
    "tl.load(p, maks=True)": "did you mean `mask`",
    "tl.store(p)": "missing a required argument: 'value'",
    "plain(n)": "decorate it with @tilec.jit",
    "math.exp(n)": "use tl.exp",
    "n(1)": "cannot call a scalar of int32",
    "tl.arange(0, n)": "must be known at compile time",
    "tl.arange(4, 4)": "is empty",
    "tl.zeros((2048, 2048), tl.int8)": "the limit is 1,048,576",
    "tl.zeros((4,), 'float32')": "expected a type",
    "n.to(tl.float8e4b8)": "no value can have the type",
    f"{ROW} + tl.arange(0, 5)": "shapes [4] and [5]",
    f"{ROW}.reshape(3, -1)": "cannot reshape [4]",
    f"{ROW}[4]": "out of range",
    f"{ROW}[{ROW}]": "tl.gather",
    f"tl.sum({ROW}, 1)": "axis 1 is out of range",
    f"tl.dot({ROW}[None], {ROW}[None])": "not [1, 4] and [1, 4]",
    f"if {ROW} > 1: pass": "tl.where",
    f"x = {ROW}; x[0] = 1": "cannot be changed in place",
    f"a, b = {ROW}": "cannot unpack",
    f"tl.store(p, {ROW})": "through a single pointer",
    f"tl.reduce({ROW}, 0, noisy)": "a combiner can only compute with scalars",
    "tl.load(n)": "expected a pointer",
    "tl.load(p, n)": "a mask must be boolean",
    "tl.load(p, cache_modifier='.zz')": "must be one of",
    "tl.atomic_or(p, 1)": "needs integers",
    "p * 2": "tl.load missing",
    "p + 1.5": "moves by an integer",
    "n // 2.0": "needs integers",
    "n % n.to(tl.uint32)": "signed and unsigned",
    "n.to(tl.uint8) + 300": "300 does not fit in uint8",
    "n + None": "not None",
    "1 // 0": "by zero",
    "2 ** 10 ** 10": "too large",
    "(1, 2)[n]": "must be known at compile time",
    "a, b = 1, 2, 3": "3 values into 2 names",
    "[].append(n)": "only a list that a variable holds",
    "tl.static_assert(1 > 2, f'{1 + 1} is wrong')": "static assertion failed: 2 is wrong",
    "tl.inline_asm_elementwise('mov.b32 $0, $1;', '=r', [n], tl.int32, True, 1)": "1 for the arguments",
    "return n": "a kernel cannot return",
    "f = lambda: 1": "cannot use lambda",
    "import os": "top of the file",
    "with p: pass": "cannot use with",
    "raise ValueError()": "tl.static_assert",
    "for i in range(0, n, 0): pass": "cannot be zero",
    "for i in range(1.5): pass": "must be integers",
    "for i in n: pass": "cannot unpack or loop over",
    "for i in tl.static_range(10**9): pass": "cannot unroll more than",
    "for i in range(n): n = p + n": "`n` is a scalar of int32 before the loop at line 3, and a scalar of pointer",
    "for i in range(n): x = i\nx": "assigned only inside the loop at line 3",
    "if n: x = 1\nx": "only one path through line 3",
    f"x = {ROW}[:2]\nif n: x = {ROW}\nx": "on one path through line 4",
    "x = 1; del x\nx": "was deleted",
    "forever(n)": "calls nest more than 64 deep",
    "sometimes(n)": "the result of sometimes is a scalar of int32 on one path",
}


@pytest.mark.parametrize("body", MISTAKES)
def test_a_mistake(translate, body):
    with pytest.raises(tilec.CompilationError) as caught:
        translate(body, HELPERS)
    error = caught.value
    assert not isinstance(error, tilec.InternalError) and error.__context__ is None
    assert MISTAKES[body] in error.message
    assert body.splitlines()[-1] in str(error) and "^" in str(error) and len(str(error).splitlines()) < 30
    assert sum("frontend" in frame.filename.split("/")[-2:] for frame in traceback.extract_tb(error.__traceback__)) <= 4


def test_the_caret_counts_characters_and_the_caller_is_shown(translate):
    with pytest.raises(tilec.CompilationError) as caught:
        translate("größe(n)", "@tilec.jit\ndef größe(é):\n    return é + é.nope")
    lines = str(caught.value).splitlines()
    assert lines[1:3] == ["    return é + é.nope", "               ^^^^^^"]
    assert lines[3].endswith(":3:5: called from here") and lines[4].strip() == "größe(n)"


def test_runaway_unrolling_is_refused(translate, monkeypatch):
    monkeypatch.setattr("tilec.frontend.emission.MAX_OPS", 500)
    monkeypatch.setattr("tilec.frontend.emission.MAX_STEPS", 5000)
    loops = "for i in tl.static_range(1000):\n  for j in tl.static_range(1000):\n    "
    with pytest.raises(tilec.CompilationError, match="over 500 operations"):
        translate(loops + "n += 1")
    with pytest.raises(tilec.CompilationError, match="over 500 operations"):
        translate("tl.randint(1, 2, n_rounds=2**40)")
    with pytest.raises(tilec.CompilationError, match="over 5,000 statements"):
        translate(loops + "pass")


def test_nesting_has_a_limit_and_a_long_sum_has_none(translate):
    assert translate("tl.store(p, n" + " + n" * 600 + ")").count("arith.addi") == 600
    assert translate("if n == tl.load(p): return\n" * 90).count("scf.if") > 80
    with pytest.raises(tilec.CompilationError, match="nest more than 100 deep"):
        translate("if n == tl.load(p): return\n" * 120)


def test_the_language_needs_a_kernel():
    with pytest.raises(tilec.CompilationError, match="only inside a kernel"):
        tl.arange(0, 4)
