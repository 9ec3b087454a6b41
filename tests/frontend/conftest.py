"""Kernels from text, and their IR."""

import itertools
import linecache
import math
import textwrap

import pytest

import tilec
import tilec.language as tl
from tilec.frontend import build_module
from tilec.ir.context import ir_scope
from tilec.ir.verify import verify
from tilec.options import Options
from tilec.signature import Pointer, Scalar

_numbers = itertools.count()


@pytest.fixture
def define():
    """Runs text as a module whose source Python can find, and gives its names."""

    def run(text, **names):
        file, text = f"<module {next(_numbers)}>", textwrap.dedent(text)
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        namespace = {"tilec": tilec, "tl": tl, "math": math, "__name__": "user", **names}
        exec(compile(text, file, "exec"), namespace)
        return namespace

    return run


@pytest.fixture
def translate(define):
    """The verified IR of a kernel with this body, whose parameters are `p`, a pointer to fp32, and `n`, an int32."""

    def run(body, helpers=""):
        indented = textwrap.indent(textwrap.dedent(body), "    ")
        text = f"@tilec.jit\ndef kernel(p, n):\n{indented}\n{textwrap.dedent(helpers)}"
        with ir_scope():
            module = build_module(define(text)["kernel"], {"p": Pointer(tl.float32), "n": Scalar(tl.int32)}, Options())
            verify(module)
            return module.operation.get_asm(enable_debug_info=True)

    return run
