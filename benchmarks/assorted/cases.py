"""Each case's arrays, and the configurations from which both compilers take their best."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilec import cdiv

BF16, FP32, FP8, INT8, INT32 = "bfloat16", "float32", "float8_e4m3fn", "int8", "int32"
Config = tuple[int, ...]
"""The tile's sizes, then warps and stages."""


class Problem(NamedTuple):
    kernel: str
    arrays: Sequence[tuple[str, int]]
    """Types and sizes. The last is the result."""
    scalars: Sequence[Any]
    grid: Callable[..., tuple[int, ...]]
    """From the tile's sizes."""
    configs: Sequence[Config]


_LARGE = [(128, 128, 64, 8, 3), (128, 256, 64, 8, 3), (128, 128, 64, 4, 4)]
_LARGE_OF_BYTES = [(128, 128, 128, 8, 3), (128, 256, 128, 8, 3), (128, 128, 128, 4, 4)]
_LARGE_OF_WORDS = [(128, 128, 32, 8, 3), (128, 256, 32, 8, 3), (128, 64, 32, 4, 4)]
_THIN = [(16, 32, 128, 4, 4), (16, 64, 128, 4, 4), (16, 32, 128, 2, 5), (16, 64, 128, 4, 6)]
_ATTENTION = [(128, 64, 8, 3), (128, 64, 4, 3), (64, 64, 4, 3)]
_CUBE, _FEW_ROWS = (4096,) * 3, (16, 8192, 8192)
_HEADS, _LENGTH, _ELEMENTS = 32, 2048, 2**26


def _tiles(*extents: int) -> Callable[..., tuple[int, ...]]:
    return lambda *tile: tuple(map(cdiv, extents, tile))


def _matmul(types: Sequence[str], shape: Sequence[int], configs: Sequence[Config], b_by_rows: bool = False) -> Problem:
    M, N, K = shape
    scalars = M, N, K, *((N, 1) if b_by_rows else (1, K)), types[0] != types[1]
    return Problem("matmul", list(zip(types, (M * K, K * N, M * N))), scalars, _tiles(M, N), configs)


def _matmul_4_bit(shape: Sequence[int], configs: Sequence[Config]) -> Problem:
    M, N, K = shape
    arrays = [(BF16, M * K), (INT8, N * K // 2), (BF16, N * K // 128), (BF16, M * N)]
    return Problem("matmul_4_bit", arrays, shape, _tiles(M, N), configs)


def _experts(M: int, N: int, K: int) -> Problem:
    arrays = [(BF16, M * K), (BF16, 8 * N * K), (INT32, M), (BF16, M * N)]
    return Problem("matmul_of_experts", arrays, (M, N, K), _tiles(M, N), _LARGE)


def _biased(head: int) -> Problem:
    each = BF16, _HEADS * _LENGTH * head
    arrays = [each, each, each, (BF16, _LENGTH**2), each]
    return Problem("attention_with_bias", arrays, (_LENGTH, head), lambda m, n: (_LENGTH // m, _HEADS), _ATTENTION)


def _backward(head: int) -> Problem:
    size, configs = _HEADS * _LENGTH * head, [(32, 128, 4, 4), (64, 128, 8, 3), (64, 64, 4, 3)]
    arrays = [*[(BF16, size)] * 4, (FP32, 2 * _HEADS * _LENGTH), (BF16, 2 * size)]
    return Problem("gradients_of_keys", arrays, (_LENGTH, head), lambda m, n: (_LENGTH // n, _HEADS), configs)


def _paged(requests: int) -> Problem:
    own, cache, pages = (BF16, requests * 16 * 128), (BF16, _ELEMENTS), _ELEMENTS // (16 * 128)
    arrays, configs = [own, cache, cache, (INT32, requests * _LENGTH // 16), own], [(32, 4, 2), (64, 4, 3), (128, 4, 3)]
    return Problem("paged_attention", arrays, (_LENGTH, pages), lambda n: (requests,), configs)


def _on_rows(what: str, width: int, result: tuple[str, int], rows: int) -> Problem:
    return Problem("on_rows", [(BF16, rows * width), result], (rows, width, what), lambda: (rows,), [(4, 1), (8, 1)])


def _on_tiles(what: str, configs: Sequence[Config]) -> Problem:
    arrays = [(BF16, _ELEMENTS), (BF16, 4 * 8192), (BF16, _ELEMENTS)]
    return Problem("on_tiles", arrays, (8192, 8192, what), _tiles(8192, 8192), configs)


def _reduction(kernel: str, shape: tuple[int, int], grid: Callable[..., int], configs: Sequence[Config]) -> Problem:
    arrays = [(BF16, _ELEMENTS), *[(BF16, shape[1])] * (kernel == "matrix_by_vector"), (FP32, max(shape))]
    return Problem(kernel, arrays, shape, lambda *tile: (grid(*tile),), configs)


CASES = {
    "int8 matmul, 4096³": _matmul((INT8, INT8, INT32), _CUBE, _LARGE_OF_BYTES),
    "tf32 matmul, 4096³, B contiguous in N": _matmul((FP32,) * 3, _CUBE, _LARGE_OF_WORDS, b_by_rows=True),
    "bf16 matmul, 2047 × 2049 × 1023": _matmul((BF16,) * 3, (2047, 2049, 1023), _LARGE_OF_WORDS, b_by_rows=True),
    "A narrowed from fp32, 4096³": _matmul((FP32, BF16, BF16), _CUBE, _LARGE),
    "int8 weights, 4096³": _matmul((BF16, INT8, BF16), _CUBE, _LARGE),
    "int8 weights, 16 × 8192 × 8192": _matmul((BF16, INT8, BF16), _FEW_ROWS, _THIN),
    "4-bit weights with scales, 4096³": _matmul_4_bit(_CUBE, _LARGE),
    "4-bit weights with scales, 16 × 8192 × 8192": _matmul_4_bit(_FEW_ROWS, _THIN),
    "fp8 matmul, 16 × 8192 × 8192": _matmul((FP8, FP8, BF16), _FEW_ROWS, [*_THIN[:2], (16, 64, 256, 4, 4)]),
    "experts on gathered rows, 8192 × 2048 × 4096": _experts(8192, 2048, 4096),
    "attention with a bias, head 64": _biased(64),
    "attention with a bias, head 128": _biased(128),
    "attention's dK and dV, head 64": _backward(64),
    "attention's dK and dV, head 128": _backward(128),
    "paged attention, 256 requests": _paged(256),
    "matrix × vector, 8192²": _reduction(
        "matrix_by_vector", (8192, 8192), lambda m, n: 8192 // m, [(1, 2048, 4, 1), (4, 1024, 4, 1), (8, 512, 4, 1)]
    ),
    "column sums, 4096 × 16384": _reduction(
        "column_sums", (4096, 16384), lambda m, n: 16384 // n, [(128, 64, 8, 1), (128, 32, 4, 1), (512, 32, 16, 1)]
    ),
    "log-sum-exp, rows of 32,768": _reduction(
        "log_sum_exp", (2048, 32768), lambda n: 2048, [(1024, 4, 1), (4096, 4, 1), (8192, 8, 1)]
    ),
    "argmax, rows of 4,096": _on_rows("argmax", 4096, (INT32, 16384), 16384),
    "histogram of 64 bins, rows of 4,096": _on_rows("histogram", 4096, (INT32, 16384 * 64), 16384),
    "sort, rows of 1,024": _on_rows("sort", 1024, (BF16, 8192 * 1024), 8192),
    "transpose, 8192²": _on_tiles("transpose", [(64, 64, 4, 1), (128, 128, 8, 1), (64, 128, 4, 1)]),
    "cumsum down chunks of 64 rows, 8192²": _on_tiles("scan", [(64, 32, 4, 1), (64, 64, 4, 1), (64, 128, 4, 1)]),
    "causal convolution of 4 taps, 8192²": _on_tiles("convolve", [(16, 256, 4, 1), (64, 64, 4, 1), (64, 128, 4, 1)]),
}
