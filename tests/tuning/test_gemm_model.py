"""The analytic model: each of its terms decides a case where it alone differs."""

import math

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.runtime.machine import typical_machine
from tilec.tuning.cost import Gemm, Tiling, estimate_cycles

LARGE = Gemm(8192, 8192, 8192, 2)
WIDE, SQUARE, SMALL = Tiling(128, 256, 64, 8, 4), Tiling(128, 128, 64, 8, 4), Tiling(64, 64, 64, 4, 4)


def cycles(gemm, tiling, target="sm_90a"):
    return estimate_cycles(gemm, tiling, typical_machine(target))


@pytest.mark.parametrize(
    "gemm, better, worse",
    [
        pytest.param(LARGE, WIDE, SMALL, id="traffic"),
        pytest.param(Gemm(512, 512, 512, 2), SMALL, WIDE, id="idle multiprocessors"),
        pytest.param(Gemm(128 * 12, 256 * 11, 4096, 2), WIDE, SQUARE, id="a full wave"),
        pytest.param(Gemm(128 * 12, 256 * 12, 4096, 2), SQUARE, WIDE, id="a nearly empty last wave"),
        pytest.param(LARGE, SQUARE, WIDE._replace(warps=4), id="registers"),
        pytest.param(LARGE, SQUARE, SQUARE._replace(stages=2), id="latency"),
        pytest.param(Gemm(64, 256, 32768, 2), SMALL._replace(splits=16), SMALL, id="a long K"),
        pytest.param(LARGE, WIDE, WIDE._replace(splits=2), id="needless splits"),
    ],
)
def test_what_is_faster(gemm, better, worse):
    assert cycles(gemm, better) < cycles(gemm, worse)


def test_shared_memory_and_empty_problems():
    assert cycles(LARGE, WIDE._replace(stages=5)) == cycles(LARGE, WIDE, "sm_80") == math.inf
    assert 0 < cycles(Gemm(0, 0, 0, 2), WIDE) < math.inf


def tuned(**names):
    sizes = [(m, n) for m in (16, 32, 64, 128) for n in (32, 64, 256)]
    configs = [tilec.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": 64}, num_warps=8) for m, n in sizes]

    @tilec.autotune(configs, key=["M"], prune_configs_by=tilec.gemm_model(**names))
    @tilec.jit
    def report(out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
        tl.store(out, BLOCK_M + BLOCK_N)

    return report


def test_five_configs_are_tried_and_the_best_estimate_serves_untimed(interpreter):
    kernel, out = tuned(), np.zeros(1, np.float16)
    kernel[(1,)](out, 8192, 8192, 8192)
    assert out == 128 + 256 and len(kernel.warmup(tl.float16, 8192, 8192, 8192, grid=(1,))) == 5


def test_one_tile_does_not_take_every_place():
    tiles = [(128, 256, stages) for stages in (3, 4, 2, 8)] + [(64, 64, 4)]
    configs = [tilec.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": 64}, 8, stages) for m, n, stages in tiles]
    kept = tilec.gemm_model()["early_config_prune"](configs, {"a": tl.float16}, M=8192, N=8192, K=8192)
    assert [configs.index(config) for config in kept] == [1, 0, 4, 2, 3]


def test_names_that_the_kernel_lacks(interpreter):
    with pytest.raises(tilec.LaunchError, match="gemm_model needs 'BM'"):
        tuned(blocks=("BM", "BN", "BK"))[(1,)](np.zeros(1), 8, 8, 8)
    with pytest.raises(ValueError, match="three names"):
        tilec.gemm_model(sizes=("M", "N"))
