"""Signatures as text: each mistake has its line and column, and what is printed reads back."""

import re

import pytest

import tilec
import tilec.language as tl
from tests.mutations import mutations
from tilec.cli.python_kernel import describe_arguments
from tilec.cli.signature_text import format_signature
from tilec.errors import Error

SIGNATURE = "*fp16:16, (i32:8, fp32, 1), T=tl.float16, MODE='a,b'"


@tilec.jit
def kernel(out, sizes, T: tl.constexpr, MODE: tl.constexpr = None):
    tl.store(out, sizes[0].to(T))


def described(signature):
    return describe_arguments(kernel, signature, {"tl": tl})


def test_what_is_printed_reads_back():
    assert described(format_signature(described(SIGNATURE))) == described(SIGNATURE)


def test_windows_text_reads_like_clean_text():
    assert described("\ufeff" + SIGNATURE.replace(", ", ",\r\n") + "\r\n") == described(SIGNATURE)


@pytest.mark.parametrize(
    "signature, message",
    [
        ("*fp32,\n  i32 i32", "line 2, column 7: expected ','"),
        ("*fp32, (i32", "column 12: expected ',' or ')'"),
        ("*fp32, i32)", "column 11: "),
        ("*fp32, 'text", "column 8: this string has no end"),
        ("*fp32, $", "column 8: unexpected character '$'"),
        ("*fp32, *float", "column 9: there is no type 'float'"),
        ("*fp32, fp32:4", "column 8: fp32 is not an integer"),
        ("*fp32, i32:" + "9" * 5000, "column 8: the number after 'i32:' must be"),
        ("*fp32, " + "9" * 5000, "column 8: a number has at most 64 characters"),
        ("*fp32, 007", "column 8: leading zeros"),
        ("*fp32, " + "9" * 30 + ", 1", "column 8: argument 'sizes'"),
        ("*fp32, tl, 1", "column 8: argument 'sizes' is of type module"),
        ("*fp32, i32, i32:4", "column 13: T is a constexpr"),
        ("*fp32, T=1, i32", "column 13: every argument after T needs a name"),
        ("*fp32, i32, T=1, T=2", "column 18: T is given twice"),
        ("*fp32, out=*fp32", "column 8: out is given twice"),
        ("*fp32, i32, U=1", "column 13: there is no parameter U"),
        ("1, 2, 3, 4, 5", "column 13: this is one argument too many"),
        ("*fp32, i32", "column 11: kernel() missing 1 required positional argument: 'T'"),
        ("(" * 4000 + ")" * 4000, "column 17: tuples are nested at most 16 deep"),
        ("1," * 9000, "at most 16384 characters"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_located(signature, message):
    with pytest.raises(Error, match=re.escape(message)) as raised:
        described(signature)
    assert len(str(raised.value)) < 1200


def test_damaged_text_is_read_or_located():
    for signature in mutations([SIGNATURE], 400):
        try:
            assert list(described(signature)) == ["out", "sizes", "T", "MODE"]
        except Error as error:
            assert re.match(r"malformed signature at line \d+, column \d+: ", str(error)) and "\x1b" not in str(error)
