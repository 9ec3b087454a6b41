"""Kernels whose text is replaced with `_unsafe_update_src`, or that are built from text."""

import inspect
import pickle
import types

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.compat.translation import Translator

SEVEN = tl.constexpr(7)


@pytest.fixture(params=["tilec", "translated"])
def kind(request):
    """The class of a kernel, and what turns one into tilec's."""
    if request.param == "tilec":
        return tilec.JITFunction, lambda kernel: kernel
    return pytest.importorskip("triton").JITFunction, lambda kernel: Translator()(kernel)


def template(out):
    tl.store(out, 1)


def result(kernel, *arguments):
    kernel[(1,)](out := np.zeros(1, np.int32), *arguments)
    return out[0]


def patch(kernel, old, new):
    kernel._unsafe_update_src(kernel.src.replace(old, new))


def test_new_text_has_its_own_names(kind):
    make, ours = kind
    kernel, untouched = make(template), make(template)
    assert result(ours(kernel)) == 1
    patch(kernel, "tl.store(out, 1)", "local = SEVEN + (")
    patch(kernel, "+ (", "+ 1\n    tl.store(out, local)")
    assert (result(ours(kernel)), result(ours(untouched))) == (8, 1)


@pytest.mark.parametrize("is_tritons", [False, True])
def test_a_helpers_new_text_reaches_its_callers(is_tritons):
    jit, step = pytest.importorskip("triton").jit if is_tritons else tilec.jit, 10

    @jit
    def helper(x):
        return x + step

    @tilec.jit
    def kernel(out):
        tl.store(out, helper(2))

    assert result(kernel) == 12
    patch(helper, "x + step", "x * step")
    assert result(kernel) == 20
    patch(helper, "x * step", "x + step")
    assert result(kernel) == 12


def test_a_kernel_from_an_empty_function(kind):
    make, ours = kind

    def empty():
        pass

    def declared(out, N: tl.constexpr, extra=100): ...

    model = make(template, repr=lambda _: "named")
    function = types.FunctionType(empty.__code__, model.get_capture_scope())
    function.__signature__, function.__name__ = inspect.signature(declared), "built"
    names = list(inspect.signature(make.__init__).parameters)[2:]
    kernel = make(function, **{name: getattr(model, name, None) for name in names})
    kernel._unsafe_update_src("def built(out, N, extra=100):\n    tl.store(out, tl.sum(tl.arange(0, N)) + extra)")
    kernel.raw_src, kernel.starting_line_number = model.raw_src, model.starting_line_number
    function.__code__ = function.__code__.replace(co_firstlineno=1)
    assert result(ours(kernel), 4) == 106 and kernel.repr(None) == "named"
    assert (model.raw_src, model.starting_line_number) == inspect.getsourcelines(template)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("1)", "missing)", r"2:19: `missing` is not defined(.|\n)*tl.store\(out, missing\)"),
        ("1)", "1 +)", r"invalid syntax(.|\n)*1 \+\)"),
        ("(out)", "(out, more)", r"must keep its parameters: \(out\)"),
        ("def ", "x = 1\ndef ", "must be one `def`"),
    ],
)
def test_errors_quote_the_new_text(kind, old, new, message):
    make, ours = kind
    patch(kernel := make(template), old, new)
    with pytest.raises(tilec.CompilationError, match=message):
        result(ours(kernel))


def test_keys_and_copies_follow_the_text():
    kernel = tilec.jit(template)
    before = kernel.cache_key
    patch(kernel, "1", "2")
    assert kernel.cache_key != before
    assert result(pickle.loads(pickle.dumps(kernel))) == result(tilec.jit(kernel)) == 2


def test_a_translator_knows_when_it_is_outdated():
    kernel, translate = pytest.importorskip("triton").jit(template), Translator()
    assert translate(kernel).file == __file__ and not translate.is_outdated()
    patch(kernel, "1", "2")
    assert translate.is_outdated()
