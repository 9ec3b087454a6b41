"""`ops.matmul` against NumPy in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilec
import tilec.language as tl
from tilec import ops
from tilec.ops._matmul import matmul_with
from tilec.ops.kernels.gemm import GemmConfig
from tilec.ops.kernels.matmul import choose_config
from tilec.runtime.machine import machine_for, typical_machine
from tilec.tuning.cost import Tiling


@tilec.jit
def relu(tile):
    return tl.maximum(tile, 0.0)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def test_a_broadcast_batch_with_bias_and_epilogue(backend, normal, assert_close):
    a, b, bias = normal(2, 1, 70, 136, dtype=bfloat16), normal(2, 72, 136, dtype=bfloat16).mT, normal(72)
    assert_close(ops.matmul(a, b, bias=bias, epilogue=relu), np.maximum(product(a, b) + bias, 0))


def test_split_k_applies_bias_and_epilogue_once(backend, normal, assert_close):
    a, b, bias = normal(2, 1, 200), normal(2, 200, 40), normal(80)[::2]
    got = matmul_with(GemmConfig(Tiling(64, 64, 64, 4, 3, splits=3)), a, b, bias, relu)
    assert_close(got, np.maximum(product(a, b) + bias, 0))


@pytest.mark.parametrize("multiprocessors", [5, 6])
def test_stream_k_shares_out_the_last_wave(backend, normal, assert_close, monkeypatch, multiprocessors):
    machine = machine_for(None)._replace(multiprocessors=multiprocessors)
    monkeypatch.setattr("tilec.ops._matmul.machine_for", lambda _: machine)
    a, b, bias = normal(2, 200, 296), normal(296, 56), normal(56)
    got = matmul_with(GemmConfig(Tiling(64, 64, 64, 4, 3), stream_k=True), a, b, bias, relu)
    assert_close(got, np.maximum(product(a, b) + bias, 0))


def test_stream_k_is_for_long_tiles_and_a_nearly_empty_wave():
    shapes = (2304, 2048, 8192), (2304, 2048, 256), (4096, 4096, 4096)
    assert [choose_config(1, *shape, 2, True, typical_machine()).stream_k for shape in shapes] == [True, False, False]


def test_fp32_keeps_its_precision(backend, normal, assert_close):
    a, b = normal(33, 21, dtype=np.float32), normal(21, 47, dtype=np.float32)
    assert_close(ops.matmul(a, b), product(a, b))


def test_an_empty_sum_leaves_the_bias(backend, normal):
    bias = normal(16)
    assert (ops.matmul(normal(3, 0), normal(0, 16), bias=bias) == bias).all()


@pytest.mark.parametrize(
    "left, right",
    [
        ((1, 1), (1, 1)),
        ((1, 64), (64, 130)),
        ((130, 64), (64, 1)),
        ((65, 1), (1, 65)),
        ((1100, 8), (8, 130)),
        ((5, 2100), (2100, 70)),
        ((3, 2, 5, 16), (16, 24)),
        ((5, 16), (2, 3, 16, 24)),
        ((2, 1, 3, 5, 16), (4, 1, 16, 24)),
        ((0, 2048), (2048, 8)),
        ((8, 8), (8, 0)),
        ((0, 8, 8), (1, 8, 8)),
    ],
    ids=str,
)
def test_shapes(interp, normal, assert_close, left, right):
    a, b = normal(*left), normal(*right)
    assert_close(ops.matmul(a, b), product(a, b))


VIEWS = {
    "transposed": lambda x: x.mT,
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "stepped": lambda x: x[:, ::2, ::2],
    "batch innermost": lambda x: x.transpose(2, 0, 1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_operands_and_output(interp, normal, assert_close, view):
    a, b, storage = view(normal(16, 16, 16)), view(normal(16, 16, 16)), np.zeros((16, 16, 16), np.float32)
    out = view(storage)
    assert ops.matmul(a, b, out=out) is out
    assert_close(out, product(a, b))
    assert np.count_nonzero(storage) == out.size


@pytest.mark.parametrize("dtype", [np.float32, "float32", tl.float32])
def test_out_dtype(interp, normal, assert_close, dtype):
    a, b = normal(16, 16), normal(16, 16)
    got = ops.matmul(a, b, out_dtype=dtype)
    assert got.dtype == np.float32
    assert_close(got, product(a, b))


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (16, 8192, 8192), (128, 8192, 8192), (16, 512, 16384)], ids=str)
def test_small_and_skinny_products_fill_one_wave(shape):
    (M, N, _), config = shape, choose_config(1, *shape, 2, True, typical_machine())
    tiling = config.tiling
    assert 120 <= tilec.cdiv(M, tiling.block_m) * tilec.cdiv(N, tiling.block_n) * tiling.splits <= 132


def test_the_tile_follows_the_number_of_multiprocessors():
    few = typical_machine()._replace(multiprocessors=32)
    assert choose_config(1, 1024, 1024, 1024, 2, True, few) == GemmConfig(Tiling(128, 256, 64, 8, 4))
