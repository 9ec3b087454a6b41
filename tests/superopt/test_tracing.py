"""Tracing keeps a function's meaning, and names what it cannot trace."""

import math

import numpy as np
import pytest

from tilec import CompilationError, LaunchError
from tilec.superopt import gelu, relu, rms_norm, silu, softmax
from tilec.superopt.arithmetics import Floats
from tilec.superopt.evaluation import evaluate
from tilec.superopt.lowering import Kernel
from tilec.superopt.tracing import trace


def assert_traced_as(function, arrays, exact, example_shapes=None):
    program = trace(function, example_shapes or [x.shape for x in arrays])
    named, extents = {view.array: x for view, x in zip(program.inputs, arrays)}, program.bind([x.shape for x in arrays])
    for target in program.targets:
        got = evaluate([Kernel(((program.result, target),))], named, extents, Floats(np.float64))
        np.testing.assert_allclose(got, exact, rtol=1e-9, strict=True)


@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda a, b: a @ b, [(2, 1, 3, 4), (5, 4, 6)]),
        (lambda a, b: a @ b, [(4,), (2, 4, 3)]),
        (lambda a, b: np.matmul(a, b), [(2, 3, 4), (4,)]),
        (lambda a, b: a @ b, [(3, 1), (1, 4)]),
        (lambda a: a @ a.T @ a, [(3, 4)]),
        (lambda a, w: a + relu(a @ w - 1) @ w, [(3, 4), (4, 4)]),
        (lambda a, b: (2 - a) / b * -(a**2), [(3, 1), (4,)]),
        (lambda a: a.sum((0, 2)) + np.mean(a, 0).max(-1), [(2, 3, 4)]),
        (lambda a: a.max() / a.mean(), [(2, 3)]),
        (lambda a: softmax(a, 0) * softmax(a.T).T + softmax(a), [(3, 3)]),
        (lambda a, g: silu(rms_norm(a, g)) - gelu(np.exp(a) ** -0.5), [(2, 3), (3,)]),
        (lambda a, b: a[:, None] * b[None, ...] / a.shape[0], [(3,), (4,)]),
        (lambda a: np.swapaxes(a, 0, 1).transpose(2, 0, 1).mT, [(2, 3, 4)]),
        (lambda a: np.transpose(a, (1, 0)) + a.transpose(1, 0), [(2, 3)]),
        (lambda a: np.maximum(+a - 1, 0) ** np.float32(2), [(2, 3)]),
    ],
)
def test_it_means_what_numpy_means(function, shapes, rng):
    arrays = [rng.uniform(0.5, 2, shape) for shape in shapes]
    assert_traced_as(function, arrays, function(*arrays))


def test_it_means_what_pytorch_means(rng):
    torch = pytest.importorskip("torch")
    F = torch.nn.functional

    def function(x, w, bias):
        hidden = F.linear(F.rms_norm(x, x.shape[-1:], bias, 1e-3), w, bias)
        scores = torch.bmm(F.gelu(hidden), F.silu(x).transpose(-1, -2)).softmax(dim=-1)
        return F.softmax(scores, 1) * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True)) - F.relu(x).amax(2, True).exp()

    arrays = [rng.standard_normal(shape) for shape in ((2, 3, 4), (4, 4), (4,))]
    assert_traced_as(function, arrays, function(*map(torch.from_numpy, arrays)).numpy())
    for refused, message in (
        (lambda x: x.max(dim=0), "amax"),
        (lambda x: torch.max(x, 0), "amax"),
        (lambda x: F.softmax(x), "no 'dim'"),
        (lambda x: torch.softmax(x, 0, torch.float32), "'dtype' in softmax"),
    ):
        with pytest.raises(CompilationError, match=message):
            trace(refused, [(2, 3)])
    with pytest.raises(CompilationError, match="'tanh'") as caught:
        trace(lambda x: torch.tanh(x), [(2,)])
    assert caught.value.location.file == __file__


def test_extents_stay_symbolic(rng):
    def function(x, w):
        return rms_norm(x) @ w * x.shape[-1] ** -0.5

    arrays = [rng.standard_normal((3, 5)), rng.standard_normal((5, 2))]
    assert_traced_as(function, arrays, function(*arrays), example_shapes=[(1, 8), (8, 8)])


def test_an_extent_that_became_a_number_cannot_change():
    program = trace(lambda x: x / math.sqrt(x.shape[1]), [(2, 16)])
    assert program.bind([(7, 16)]) == {"i": 7, "j": 16}
    with pytest.raises(LaunchError, match="dimension 1 must be 16, since .* used that extent as a Python number"):
        program.bind([(2, 4)])


@pytest.mark.parametrize(
    "scale",
    [lambda n: math.sqrt(2 * n), lambda n: n**-0.25, lambda n: {4: 2}.get(n, 1), lambda n: 9 // (n - 1), np.float32],
)
def test_any_python_use_of_an_extent_fixes_it(scale, rng):
    def function(x):
        return x * scale(x.shape[1])

    assert trace(function, [(2, 4)]).fixed == {"j": 4}
    assert_traced_as(function, [x := rng.random((2, 4))], function(x))


def in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: np.log(x), "does not support 'log'"),
        (lambda x: x.reshape(6), "does not support 'reshape'"),
        (lambda x: np.concatenate([x, x]), "does not support 'concatenate'"),
        (lambda x: x[0], "does not support indexing"),
        (lambda x: x**3, "does not support a power"),
        (lambda x: x * (x > 0), "does not support '>'"),
        (lambda x: x if x else -x, "a branch on a tensor"),
        (lambda x: np.exp(x, dtype=float), "this call of 'exp'"),
        (lambda x: x.add(x, alpha=2), "this call of 'add'"),
        (lambda x: np.transpose(x, axes=(1, 0)), "this call of 'transpose'"),
        (lambda x: np.sum(x, 0, np.float32), "'dtype' or 'out' in sum"),
        (lambda x: x.sum(()), "over no axes"),
        (lambda x: np.maximum(x, 1), "'maximum', except with 0"),
        (lambda x: 1 ^ x, r"does not support '\^'"),
        (lambda x: x.sum(2), r"shape \(2, 3\) has no axis 2"),
        (lambda x: x @ x, r"cannot multiply matrices of shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: x + x.T, r"cannot add shapes \(2, 3\) and \(3, 2\)"),
        (lambda x: x + np.ones(3), "of type ndarray; pass arrays as arguments"),
        (lambda x: x.transpose(0, 1), "one thing in NumPy and another in PyTorch"),
        (lambda x: x * math.inf, "must be finite"),
        (lambda x: x * 10**400, "too large for a float"),
        (lambda x: (x, x), "must return one tensor, not a tuple"),
        (lambda x, y: x, "cannot call the function with 1 arrays"),
        (lambda x: sum([x] * 2000), "too long to search"),
        (in_place, "an update in place"),
    ],
)
def test_a_mistake_is_named_at_its_line(function, message):
    with pytest.raises(CompilationError, match=message) as caught:
        trace(function, [(2, 3)])
    place = caught.value.location
    assert (place.file, place.line) == (__file__, function.__code__.co_firstlineno + (function is in_place))
