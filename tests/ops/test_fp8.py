"""The block-scaled products against float64, the quantisers, and what both refuse."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import tilec
from tests.end_to_end.support import on_hopper
from tilec.ops import _grouped, fp8
from tilec.ops.kernels.gemm import GemmConfig
from tilec.ops.kernels.grouped_gemm import choose_config
from tilec.ops.operands import describe
from tilec.runtime.machine import machine_for, typical_machine
from tilec.tuning.cost import Tiling

UNTOUCHED = 7.0


@pytest.fixture
def several_waves(monkeypatch):
    """Small shapes then get the persistent kernels that large ones do."""
    monkeypatch.setattr(_grouped, "machine_for", lambda device: machine_for(device)._replace(multiprocessors=2))


def scaled(rng, *shape, rows_per_scale=1, order="C"):
    """A pair whose scales vary a thousandfold, and what it stands for."""
    *groups, rows, K = shape
    data = (rng.standard_normal(shape) * 64).clip(-448, 448).astype(float8_e4m3fn)
    scales = (1000 ** -rng.random((*groups, -(-rows // rows_per_scale), K // 128))).astype(np.float32, order)
    spread = scales.repeat(rows_per_scale, -2)[..., :rows, :].repeat(128, -1)
    return (data, scales), data.astype(np.float64) * spread


def operands(rng, is_scaled, a_shape, b_shape):
    if is_scaled:
        return scaled(rng, *a_shape, order="F"), scaled(rng, *b_shape, rows_per_scale=128)
    arrays = (rng.standard_normal(shape).astype(bfloat16) for shape in (a_shape, b_shape))
    return [(array, array.astype(np.float64)) for array in arrays]


def assert_rows(out, exact, live=True):
    """Each row of each block of B's scales is judged alone, or the large scales would hide the small."""
    live = np.broadcast_to(live, out.shape[:-1])
    assert (out[~live] == UNTOUCHED).all()
    for start in range(0, out.shape[-1], 128):
        got, wanted = (array[live][:, start : start + 128].astype(np.float64) for array in (out, exact))
        assert (np.linalg.norm(got - wanted, axis=1) < 5e-3 * np.linalg.norm(wanted, axis=1)).all()


def check_contiguous(rng, is_scaled, groups_of_blocks, M, N, K):
    (lhs, a), (rhs, b) = operands(rng, is_scaled, (M, K), (2, N, K))
    out, m_indices = np.full((M, N), UNTOUCHED, bfloat16), np.int32(groups_of_blocks).repeat(128)[:M]
    product = fp8.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous if is_scaled else fp8.m_grouped_bf16_gemm_nt_contiguous
    product(lhs, rhs, out, m_indices)
    assert_rows(out, (a @ b.mT)[m_indices.clip(0, 1), np.arange(M)], np.isin(m_indices, (0, 1)))


def check_masked(rng, is_scaled, counts, expected_m, M, N, K):
    (lhs, a), (rhs, b) = operands(rng, is_scaled, (len(counts), M, K), (len(counts), N, K))
    out, live = np.full((len(counts), M, N), UNTOUCHED, bfloat16), np.arange(M) < np.array(counts)[:, None]
    for array in lhs if is_scaled else [lhs]:
        array[~live] = np.nan
    product = fp8.m_grouped_gemm_fp8_fp8_bf16_nt_masked if is_scaled else fp8.m_grouped_bf16_gemm_nt_masked
    product(lhs, rhs, out, np.int32(counts), expected_m)
    assert_rows(out, a @ b.mT, live)


def check_tile(rng, M, N, K, height, width):
    (lhs, a), (rhs, b) = operands(rng, True, (M, K), (N, K))
    out = np.zeros((M, N), bfloat16)
    config = GemmConfig(Tiling(height, width, 128, height // 16, 2), {"persistent": True})
    _grouped.multiply("dense", True, _grouped.Arguments(*lhs, *rhs, out), config=config)
    assert_rows(out, a @ b.T)


def test_dense_tiles_that_straddle_two_scales(backend, rng):
    check_tile(rng, 132, 232, 256, 128, 112)


@on_hopper
@pytest.mark.parametrize(
    "M, N, K, height, width", [(36, 168, 640, 128, 48), (200, 136, 256, 192, 128), (4, 392, 128, 128, 192)]
)
def test_the_other_kinds_of_tile(backend, rng, M, N, K, height, width):
    check_tile(rng, M, N, K, height, width)


@pytest.mark.parametrize("is_scaled", [True, False], ids=["fp8", "bf16"])
def test_contiguous_skips_what_is_not_a_group(backend, several_waves, rng, is_scaled):
    check_contiguous(rng, is_scaled, [1, -1, 2, 0], 400, 32, 256 if is_scaled else 80)


def test_masked_clamps_its_counts_and_outruns_its_hint(backend, several_waves, rng):
    check_masked(rng, True, [70, -5, 2**31 - 1, 3], 20, 80, 32, 256)


@on_hopper
def test_grouped_products_of_one_wave(backend, rng):
    check_contiguous(rng, True, [-1, 1], 136, 16, 128)
    check_masked(rng, True, [70, 0], 20, 72, 16, 128)


@pytest.mark.gpu
def test_masked_replays_in_a_graph_as_its_counts_change(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    lhs = fp8.per_token_cast_to_fp8(torch.randn(2, 300, 512, device="cuda"))
    rhs = fp8.per_block_cast_to_fp8(torch.randn(2, 256, 512, device="cuda"))
    out = torch.empty(2, 300, 256, dtype=torch.bfloat16, device="cuda")
    counts = torch.full((2,), 300, dtype=torch.int32, device="cuda")
    fp8.m_grouped_gemm_fp8_fp8_bf16_nt_masked(lhs, rhs, out, counts, 64)
    whole, graph = out.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fp8.m_grouped_gemm_fp8_fp8_bf16_nt_masked(lhs, rhs, out, counts, 64)
    for live in ([0, 65], [300, 1]):
        counts.copy_(torch.tensor(live))
        out.fill_(UNTOUCHED)
        graph.replay()
        is_live = torch.arange(300, device="cuda")[:, None] < counts[:, None, None]
        assert torch.equal(out, torch.where(is_live, whole, UNTOUCHED))


@pytest.mark.parametrize("M, N, K, order", [(1, 8, 128, "C"), (67, 300, 384, "F"), (257, 1301, 256, "C")])
def test_dense_shapes(interp, rng, M, N, K, order):
    (lhs, a), (rhs, b) = scaled(rng, M, K, order=order), scaled(rng, N, K, rows_per_scale=128)
    around = np.full((M + 2, N + 2), UNTOUCHED, bfloat16)
    fp8.gemm_fp8_fp8_bf16_nt(lhs, rhs, out := around[1:-1, 1:-1])
    assert_rows(out, a @ b.T)
    out[:] = UNTOUCHED
    assert (around == UNTOUCHED).all()


@pytest.mark.parametrize("is_scaled", [True, False], ids=["fp8", "bf16"])
def test_grouped_shapes(interp, rng, is_scaled):
    check_contiguous(rng, is_scaled, [2**31 - 1, 1, -(2**31), 0, 1], 600, 520, 128)
    for expected_m in (0, 10**6):
        check_masked(rng, is_scaled, [0, 129, 200], expected_m, 200, 136, 128)


@pytest.mark.parametrize("M, N, G", [(0, 8, 2), (8, 0, 2), (8, 8, 0)])
def test_empty_shapes_do_nothing(interp, M, N, G):
    lhs, rhs = fp8.per_token_cast_to_fp8(ones(G, M, 128)), fp8.per_block_cast_to_fp8(ones(G, N, 128))
    assert lhs[1].shape == (G, M, 1) and rhs[1].shape == (G, -(-N // 128), 1)
    fp8.m_grouped_gemm_fp8_fp8_bf16_nt_masked(lhs, rhs, ones(G, M, N), np.full(G, 8, np.int32), 8)
    out, m_indices = ones(M, N), np.zeros(M, np.int32)
    fp8.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(fp8.per_token_cast_to_fp8(ones(M, 128)), rhs, out, m_indices)
    assert (out == 1).all()


@pytest.mark.parametrize("cast, height", [(fp8.per_token_cast_to_fp8, 1), (fp8.per_block_cast_to_fp8, 128)])
def test_quantisers(backend, rng, cast, height):
    x = (rng.standard_normal((2, 130, 256)) * 1000 ** rng.random((2, 130, 1))).astype(bfloat16)
    x[1, :128, :128] = 0
    data, scales = cast(x)
    by_row = np.abs(x.astype(np.float32)).reshape(2, 130, 2, 128).max(3)
    largest = np.maximum(np.maximum.reduceat(by_row, range(0, 130, height), axis=1), np.float32(1e-4))
    factors = (448 / largest).repeat(height, 1)[:, :130].repeat(128, 2)
    assert np.array_equal(scales, largest / 448)
    assert data.dtype == float8_e4m3fn and np.array_equal(data, (x.astype(np.float32) * factors).astype(data.dtype))
    assert scales.strides[1:] == ((4, 132 * 4) if height == 1 else (8, 4))


@pytest.mark.parametrize("M, N, tile", [(256, 7168, (128, 112)), (64, 2112, (64, 16)), (4096, 2112, (192, 128))])
def test_widths_give_the_fewest_and_fullest_waves(M, N, tile):
    config = choose_config(1, M, N, 1, False, typical_machine())
    assert config.tiling[:2] == tile


@pytest.mark.parametrize("grouping, M", [("dense", 4096), ("contiguous", 4096), ("masked", 256)])
@pytest.mark.parametrize("K", [512, 1024])  # The first is unrolled whole.
def test_hopper_gets_the_fast_path(monkeypatch, grouping, M, K):
    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    a_groups, b_groups = (4,) * (grouping == "masked"), (4,) * (grouping != "dense")
    arrays = _grouped.Arguments(
        np.zeros((*a_groups, M, K), float8_e4m3fn),
        ones(*a_groups, K // 128, M, dtype=np.float32).mT,
        *pair((*b_groups, 7168, K), 56),
        np.empty((*a_groups, M, 7168), bfloat16),
        np.empty(M, np.int32) if grouping == "contiguous" else None,
        np.empty(4, np.int32) if grouping == "masked" else None,
    )
    described = _grouped.Arguments(*(None if array is None else describe("", array) for array in arrays))
    launch = _grouped.make_plan(grouping, described, M, typical_machine(), None).launch
    compiled = launch.kernel.warmup(*arrays, *launch.trailing, grid=launch.grid, **launch.pinned_keywords)
    assert compiled.plan.persistent and len(compiled.plan.tensor_maps) == 4
    assert "wgmma.mma_async" in compiled.asm["ptx"] and compiled.spill_bytes == 0
    assert "serialized" not in compiled.products.ptxas_log
    assert sum("prefetched by producer warps" in remark for remark in compiled.remarks) >= 4


def ones(*shape, dtype=bfloat16):
    return np.ones(shape, dtype)


def pair(shape, scale_rows):
    return np.zeros(shape, float8_e4m3fn), ones(*shape[:-2], scale_rows, shape[-1] // 128, dtype=np.float32)


A, B, OUT, ROWS = pair((8, 256), 8), pair((16, 256), 1), ones(8, 16), np.zeros(8, np.int32)
AS, BS, OUTS = pair((2, 8, 256), 8), pair((2, 16, 256), 1), ones(2, 8, 16)
dense, contiguous = fp8.gemm_fp8_fp8_bf16_nt, fp8.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous
masked = fp8.m_grouped_gemm_fp8_fp8_bf16_nt_masked
REFUSALS = {
    "'lhs' must be a pair": lambda: dense(A[0], B, OUT),
    "'rhs_scales': it is of type NoneType": lambda: dense(A, (B[0], None), OUT),
    "'lhs' must hold fp8e4nv, not bf16": lambda: dense((ones(8, 256), A[1]), B, OUT),
    "'lhs_scales' must hold fp32, not bf16": lambda: dense((A[0], ones(8, 2)), B, OUT),
    "'out' must hold bf16, not fp32": lambda: dense(A, B, ones(8, 16, dtype=np.float32)),
    r"'rhs' must have shape \(16, 256\)": lambda: dense(A, pair((16, 128), 1), OUT),
    "multiple of 128, but 'lhs'": lambda: dense(pair((8, 192), 8), pair((16, 192), 1), OUT),
    r"'lhs_scales' must have shape \(8, 2\)": lambda: dense((A[0], A[1].T), B, OUT),
    r"'rhs_scales' must have shape \(1, 2\)": lambda: dense(A, pair((16, 256), 16), OUT),
    r"'out' must have shape \(8, 16\)": lambda: dense(A, B, OUT.T),
    "'out' overlaps 'lhs'": lambda: dense(A, B, A[0].view(bfloat16)[:, :16]),
    r"'rhs' must be \(G, N, K\)": lambda: contiguous(A, B, OUT, ROWS),
    "'m_indices' must hold i.*32": lambda: contiguous(A, BS, OUT, ROWS.astype(np.int64)),
    r"'m_indices' must have shape \(8,\)": lambda: contiguous(A, BS, OUT, ROWS[:1]),
    r"'rhs' must have shape \(2, 16, 256\)": lambda: masked(AS, pair((3, 16, 256), 1), OUTS, ROWS[:2], 8),
    r"'masked_m' must have shape \(2,\)": lambda: masked(AS, BS, OUTS, ROWS, 8),
    "'expected_m' must be an integer": lambda: masked(AS, BS, OUTS, ROWS[:2], -1),
    "'lhs' must hold bf16": lambda: fp8.m_grouped_bf16_gemm_nt_contiguous(A[0], BS[0], OUT, ROWS),
    "multiple of 128, but 'x'": lambda: fp8.per_token_cast_to_fp8(ones(8, 100)),
    "the axes of 'x' must be": lambda: fp8.per_block_cast_to_fp8(ones(128)),
    "'x' must hold fp16, bf16 or fp32": lambda: fp8.per_block_cast_to_fp8(A[0]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(interp, message):
    with pytest.raises(tilec.LaunchError, match=message):
        REFUSALS[message]()
