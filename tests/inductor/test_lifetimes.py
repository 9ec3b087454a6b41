"""A launch lets go of its tensors at once. CUDA graphs refuse a tensor that only the garbage collector would free."""

import gc
import weakref

import pytest
import torch

import tilec
import tilec.ops
from benchmarks.pytorch.check import UNTIMED
from tests.inductor.test_own_kernels import axpy, blocks, increment


def plain(x):
    tilec.jit(axpy.fn)[(1,)](out := torch.empty_like(x), x, x, 16, 2.0)
    return out


def traced(x):
    axpy[(1,)](out := torch.empty_like(x), x, x, 16, 2.0)
    return out


def tuned(x):
    increment[blocks](x, x.numel())
    return x + 1


def ready(x):
    return tilec.ops.softmax(tilec.ops.matmul(x, x))


def compiled(function):
    function = torch.compile(function, backend="tilec", options=UNTIMED)
    function(torch.ones(16, 16, dtype=torch.float16))  # Dynamo keeps what it traced with.
    return function


@pytest.mark.parametrize("backend", ["interp", "sim"])
@pytest.mark.parametrize(
    "make",
    [lambda: plain, lambda: tuned, lambda: ready, lambda: compiled(traced), lambda: compiled(lambda x: x @ x)],
    ids=["first launch", "tuned", "ops", "compiled launch", "compiled product"],
)
def test_no_cycle_holds_the_tensors(make, backend, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", backend)
    function, x = make(), torch.ones(16, 16, dtype=torch.float16)
    monkeypatch.setattr(gc, "enable", lambda: None)
    gc.disable()
    try:
        alive = [weakref.ref(tensor.untyped_storage()) for tensor in (x, function(x))]
        del x
        assert [reference() is None for reference in alive] == [True, True]
    finally:
        monkeypatch.undo()
        gc.enable()
