"""Python that Triton refuses and that has a plain meaning. Each body runs as a kernel, and as Python."""

import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import tilec

BODIES = {
    "a dead name takes another shape": """
        x = tl.arange(0, 4)
        result = tl.sum(x)
        for i in range(n):
            x = tl.arange(0, 8) + i
            result += tl.sum(x)
    """,
    "a dead name is None before": """
        x, result = None, 0
        for i in range(n):
            x = i * 2
            result += x
    """,
    "the last of a loop that surely runs": """
        for i in range(3):
            x = i + n
        result = x * 10 + i
    """,
    "rebound in a loop that surely runs": """
        x = tl.arange(0, 4)
        for i in range(1, 3):
            x = n * 0.5 + i
        result = x
    """,
    "set in nested loops": """
        for i in range(2):
            for j in range(5, 0, -2):
                x = i * 100 + j + n
        result = x
    """,
    "set before a break": """
        count = 0
        while True:
            square = count * count
            if square > n:
                break
            count += 1
        result = square
    """,
    "set by an earlier trip than the one that breaks": """
        for i in range(9):
            if i > n:
                break
            x = i * 3
        result = x
    """,
    "skipped by continue": """
        for i in range(4):
            if i > n:
                continue
            x = i + 1
        result = x
    """,
    "an integer becomes a float": """
        result = 0
        for i in range(n):
            result += 0.25
    """,
    "promotion spreads over trips": """
        a, b, c = 0, 0, 0
        for i in range(n):
            a, b, c = b, c, c + 0.5
        result = a
    """,
    "promotion in nested loops": """
        result = 1
        for i in range(n):
            j = 0
            while j < i:
                result = result * 1.5
                j += 1
    """,
    "a narrower value comes back": """
        result = 0.5
        for i in range(n):
            result = result > 0.75
    """,
    "the old value is kept beside a wider one": """
        x, result = n, 0
        for i in range(2):
            result = x
            x = i + 0.5
    """,
    "a scalar becomes a tile": """
        total = 0
        for i in range(n):
            total += tl.arange(0, 4) * i
        result = tl.sum(total)
    """,
    "arms of two types": """
        if n > 1:
            result = n * 0.5
        else:
            result = n
        result += n if n > 2 else n * 0.25
    """,
    "a negative number meets an unsigned one": """
        result = -1
        for i in range(n):
            result = tl.cast(i, tl.uint32)
    """,
    "neither half holds the other": """
        result = tl.cast(n * 2.0**40, tl.bfloat16) if n > 1 else tl.cast(n + 2.0**-10, tl.float16)
    """,
    "a list by index": """
        sums = [0, 0.0, [1, 2]]
        for i in range(n):
            sums[0] += i
            sums[-2] = sums[0] * 0.5
            if i > 1:
                sums[2][1] *= 3
        result = sums[0] + sums[1] + sums[2][1]
    """,
    "a list that grows": """
        parts = []
        for i in tl.static_range(3):
            parts.append(n + i)
        parts.extend([n, 7])
        parts[1:3] = [100]
        result = sum(parts) * len(parts)
    """,
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("where", ["interp", "sim"])
def test_a_kernel_gives_what_python_gives(define, monkeypatch, name, where):
    monkeypatch.setenv("TILEC_BACKEND", where)
    text = f"def body(out, n):{textwrap.indent(textwrap.dedent(BODIES[name]), '    ')}    tl.store(out, result)"
    kernel = tilec.jit(do_not_specialize=["n"])(define(text)["body"])
    numpy = SimpleNamespace(arange=np.arange, sum=np.sum, static_range=range, store=np.ndarray.fill)
    vars(numpy).update(cast=lambda x, _: x, uint32=None, bfloat16=None, float16=None)
    for n in (0, 1, 2, 5):
        got, wanted = np.zeros(1), np.zeros(1)
        kernel[(1,)](got, n)
        define(text, tl=numpy)["body"](wanted, n)
        assert got == wanted, n


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in range(n):\n    x = i\ntl.store(p, x)", "`x` is assigned only inside the loop .* may not run"),
        ("x = p\nfor i in range(n):\n    x = i\ntl.store(p, x)", "`x` is a scalar of pointer<fp32> before the loop"),
        ("for i in range(3):\n    if n:\n        x = i\ntl.store(p, x)", "`x` is assigned on only one path"),
        ("for i in range(3):\n    y = x\n    x = i\ntl.store(p, x)", "`x` is read before it is assigned"),
        ("x = tl.arange(0, 2)\nfor i in range(3):\n    x = tl.cat(x, x)", "must keep its shape"),
        ("a = [n, n]\nb = a\nb[0] = 1", "the list `b` may have another name"),
        ("a = [n, n]\na[n] = 1", "loop with tl.static_range"),
        ("a = [n, n]\na[2] = 1", "out of range"),
        ("a = [n]\nfor i in range(n):\n    a.append(i)", "a tuple of 1 before the loop"),
        ("change([n, n])", "the list `items` may have another name"),
    ],
)
def test_what_has_no_plain_meaning_is_refused(translate, body, message):
    with pytest.raises(tilec.CompilationError, match=message):
        translate(body, "@tilec.jit\ndef change(items):\n    items[0] = 1")


def test_a_helper_may_return_from_only_some_trips(define, backend):
    names = define("""
        @tilec.jit
        def first_above(x, limit):
            for i in range(8):
                if tl.load(x + i) > limit:
                    return i, tl.full((4,), i, tl.int32)

        @tilec.jit
        def kernel(out, x):
            index, tile = first_above(x, 20)
            tl.store(out + tl.arange(0, 4), index + tile)
    """)
    out = np.zeros(4, np.int32)
    names["kernel"][(1,)](out, np.arange(8, dtype=np.int32) ** 2)
    assert out.tolist() == [10] * 4
