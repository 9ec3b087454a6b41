"""Indexing and shape operations against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec

X = np.arange(48, dtype=np.int32).reshape(2, 4, 6)
INDICES = [
    "1",
    "-1, 2",
    "1, 2, 3",
    ":, 1:3",
    "..., ::2",
    "..., ::-1",
    "None, 0, :, None",
    ":, 3:0:-2, -2:",
    "..., 4:99",
]
MOVES = {
    "x.T": X.swapaxes(1, 2),
    "tl.permute(x, (2, 0, 1))": X.transpose(2, 0, 1),
    "x.trans(1, 0, 2)": X.swapaxes(0, 1),
    "x.reshape(3, -1)": X.reshape(3, 16),
    "tl.view(x, [8, 6])": X.reshape(8, 6),
    "x.ravel()": X.ravel(),
    "tl.expand_dims(x, (0, -1))": X[None, ..., None],
    "x[0, 0].broadcast_to(3, 6)": np.tile(X[0, 0], (3, 1)),
    "tl.broadcast(x[0, :, :1], x)[0]": np.broadcast_to(X[0, :, :1], X.shape),
    "tl.cat(x, -x, dim=1)": np.concatenate([X, -X], 1),
    "tl.join(x, 7)": np.stack([X, np.full_like(X, 7)], -1),
    "tl.split(x.reshape(24, 2))[1]": X.ravel()[1::2],
    "tl.interleave(x, -x)": np.stack([X, -X], -1).reshape(2, 4, 12),
    "tl.flip(x, 1)": X[:, ::-1],
    "tl.gather(x, x[:, :3] % 4, 1)": np.take_along_axis(X, X[:, :3] % 4, 1),
    "x[:, x[0, 0, 2], x[0, 0, 1] - 2]": X[:, 2, -1],
    "tl.full((2, 3), x[1, 0, 0], tl.int32) + tl.zeros_like(x[0, 0, :3])": np.full((2, 3), 24, np.int32),
    "tl.arange(-2, 3)": np.arange(-2, 3, dtype=np.int32),
    "x[1, 1, 1][:, None]": X[1, 1, 1:2],
}


@pytest.mark.parametrize("index", INDICES)
def test_indexing(compute, index):
    assert_array_equal(compute(f"x[{index}]", x=X), eval(f"X[{index}]"), strict=True)


@pytest.mark.parametrize("expression", MOVES)
def test_movement(compute, expression):
    assert_array_equal(compute(expression, x=X), MOVES[expression], strict=True)


def test_swizzle2d_runs_down_each_band(compute):
    rows, columns = np.indices((3, 2), np.int32)
    got = compute("tl.join(*tl.swizzle2d(i, j, 3, 2, 2))", i=rows, j=columns)
    assert got.reshape(6, 2).tolist() == [[0, 0], [1, 0], [0, 1], [1, 1], [2, 0], [2, 1]]


def test_a_tiles_type_gives_its_shape(type_of):
    assert type_of("tl.zeros(x.type.get_block_shapes(), tl.int8)", x=np.zeros((2, 3)))[1] == (2, 3)


def test_squeeze_and_unsqueeze(type_of):
    x = np.zeros((2, 1, 4), np.int32)
    assert type_of("tl.squeeze(x, -2)", x=x)[1] == (2, 4)
    assert type_of("x.unsqueeze(-1).squeeze(1)", x=x)[1] == (2, 4, 1)
    with pytest.raises(tilec.CompilationError, match="its extent is not 1"):
        type_of("tl.squeeze(x, 0)", x=x)
