"""Evaluates one expression of the language on arrays."""

import itertools
import linecache

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec import dtypes
from tilec.frontend import build_module
from tilec.ir.context import ir_scope
from tilec.options import Options
from tilec.signature import Constant, Pointer

_numbers = itertools.count()


def _whole(name, shape):
    return f"{name} + tl.reshape(tl.arange(0, {np.prod(shape, dtype=int)}), {shape})" if shape else name


def _kernel(expression, arrays, names, last_line):
    lines = [
        f"def kernel(out, {', '.join(arrays)}):",
        *(f"    {name} = tl.load({_whole(name, array.shape)})" for name, array in arrays.items()),
        f"    result = {expression}",
        f"    {last_line}",
    ]
    file, text = f"<expression {next(_numbers)}>", "\n".join(lines) + "\n"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = {"tl": tl, "libdevice": tl.extra.libdevice, **names}
    exec(compile(text, file, "exec"), namespace)
    return tilec.jit(namespace["kernel"])


def _split(values):
    arrays = {name: np.array(x, order="C") for name, x in values.items() if isinstance(x, np.ndarray | np.generic)}
    return arrays, {name: value for name, value in values.items() if name not in arrays}


def _type_of(expression, **values):
    arrays, names = _split(values)
    found = []
    names["report"] = lambda *described: found.extend(described)
    kernel = _kernel(expression, arrays, names, "report(result.dtype, result.shape)")
    arguments = {name: Pointer(dtypes.from_numpy(array.dtype)) for name, array in arrays.items()}
    with ir_scope():
        build_module(kernel, {"out": Constant(None), **arguments}, Options())
    return tuple(found)


@pytest.fixture
def type_of():
    """`type_of("x + y", x=array, y=3)` is the result's type and shape. Arrays are tiles, and the rest are constants."""
    return _type_of


@pytest.fixture
def compute(backend):
    """Like `type_of`, but runs the expression and gives its value."""

    def run(expression, **values):
        dtype, shape = _type_of(expression, **values)
        arrays, names = _split(values)
        out = np.zeros(shape, dtype.numpy)
        kernel = _kernel(expression, arrays, names, f"tl.store({_whole('out', shape)}, result)")
        kernel[(1,)](*(array.reshape(-1) for array in (out, *arrays.values())))
        return out

    return run
