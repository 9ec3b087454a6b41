"""The project's own launches. Each suite yields a name, and then makes the launches that go by it.

No kernel runs and no array is touched, so the sizes are the real ones. `python -m` this with a suite and a file.
"""

import contextlib
import io
import itertools
import os
import runpy
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import tilec
from benchmarks.replay import launches
from benchmarks.replay.recorder import Recorder

TARGETS = ("sm_90a", "sm_80")
FUZZ_SEEDS = range(40)
_EXAMPLES = ("add", "attention", "dropout", "hardware_tanh", "layer_norm", "matmul", "scheduled_matmul", "softmax")


def _array(*shape: int, dtype: Any = bfloat16) -> np.ndarray:
    return np.empty(shape, dtype)


def _spelled(*numbers: int) -> str:
    return "x".join(map(str, numbers))


def examples() -> Iterator[str]:
    for name in _EXAMPLES:
        yield name
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            runpy.run_module(f"examples.{name}", run_name="__main__")


def benchmarks() -> Iterator[str]:
    """Every config of the performance page. Shapes that compile alike are there once."""
    from benchmarks import suites, workbench_suite
    from examples.hardware_tanh import hardware_tanh
    from examples.scheduled_matmul import scheduled_matmul

    planned = {}
    for shape, config in itertools.product((suites.MATMUL_SHAPES[1], suites.MATMUL_SHAPES[-1]), suites.MATMUL_CONFIGS):
        planned[f"matmul-{_spelled(*shape)}-{_spelled(*config)}"] = suites.matmul_launch("tilec", shape, config)
    for config in suites.MATMUL_CONFIGS:
        plain = suites.matmul_launch("tilec", suites.MATMUL_SHAPES[1], config, tma=False, warp_specialize=False)
        planned[f"matmul-no-tma-{_spelled(*config)}"] = plain
    for head, causal, config in itertools.product((64, 128), (False, True), suites.ATTENTION_CONFIGS):
        name = f"attention-{head}{'-causal' * causal}-{_spelled(*config)}"
        planned[name] = suites.attention_launch("tilec", head, causal, config)
    for kernel, (width, choices) in itertools.product(("softmax", "rms_norm"), suites.ROW_WARPS.items()):
        planned |= {f"{kernel}-{width}-w{w}": suites.row_launch("tilec", kernel, width, w) for w in choices}
    for name, launch in planned.items():
        yield name
        launch.kernel[launch.grid](*launch.values(lambda _: _array(64)), **launch.keywords)
    for name, pipeline in (("capped", None), ("capped-hardware-tanh", [hardware_tanh, *tilec.default_pipeline()])):
        yield f"attention-{name}"
        arguments = *(_array(64) for _ in "qkvo"), workbench_suite.LENGTH, 0.1, workbench_suite.CAP, 128, 128
        workbench_suite.capped_attention[32, 32](*arguments, num_warps=8, num_stages=2, pipeline=pipeline)
    yield "scheduled-matmul"
    scheduled_matmul[132,](*(_array(64) for _ in "abc"), 4096, 4096, 4096, 128, 256, 64, 4, num_warps=8)


def assorted() -> Iterator[str]:
    from benchmarks.assorted import kernels
    from benchmarks.assorted.cases import CASES

    for title, case in CASES.items():
        words = title.replace(" × ", "x").replace("³", "").replace("²", "").replace(",", "").replace("'s", "").split()
        for *tile, warps, stages in case.configs:
            yield "-".join([*words, _spelled(*tile, warps, stages)])
            arrays = [_array(size, dtype=dtype) for dtype, size in case.arrays]
            launch = getattr(kernels, case.kernel)[case.grid(*tile)]
            launch(*arrays, *case.scalars, *tile, num_warps=warps, num_stages=stages)


def fuzz() -> Iterator[str]:
    from tests.fuzz.choices import Choices
    from tests.fuzz.generate import generate

    with tempfile.TemporaryDirectory() as folder:
        for seed in FUZZ_SEEDS:
            case = generate(Choices(seed))
            yield f"{case.family}-{seed}"
            case.load(Path(folder))[case.launch.grid](*case.launch.prepare()[1], **case.launch.options)


# The rest are of tilec's library, and are recorded under each commit. They may use only its public names.


def ops() -> Iterator[str]:
    shapes = [(1024,) * 3, (4096,) * 3, (16, 8192, 8192), (128, 8192, 8192), (128, 256, 16384), (3000, 5000, 2504)]
    for (M, N, K), major in itertools.product(shapes, "KN"):
        yield f"matmul-{_spelled(M, N, K)}-{major}-major"
        tilec.ops.matmul(_array(M, K), _array(N, K).T if major == "K" else _array(K, N))
    yield "matmul-batched-bias"
    tilec.ops.matmul(_array(8, 512, 512), _array(8, 512, 512), bias=_array(512))
    yield "matmul-fp32"
    tilec.ops.matmul(*(_array(1024, 1024, dtype=np.float32) for _ in "ab"))
    for head, causal in itertools.product((64, 96, 128), (False, True)):
        yield f"attention-{head}{'-causal' * causal}"
        tilec.ops.attention(_array(4, 32, 4096, head), *(_array(4, 8, 4096, head) for _ in "kv"), causal=causal)
    for width in (128, 1024, 4096, 32768):
        for name, vectors in (("softmax", 0), ("rms_norm", 1), ("layer_norm", 2)):
            yield f"{name}-{width}"
            getattr(tilec.ops, name)(_array(2**27 // width, width), *(_array(width) for _ in range(vectors)))


def fp8() -> Iterator[str]:
    from tilec.ops import fp8

    def left(*rows: int, K: int) -> tuple[np.ndarray, np.ndarray]:
        scales = _array(*rows[:-1], K // 128, rows[-1], dtype=np.float32).swapaxes(-1, -2)
        return _array(*rows, K, dtype=float8_e4m3fn), scales

    def right(*groups: int, N: int, K: int) -> tuple[np.ndarray, np.ndarray]:
        return _array(*groups, N, K, dtype=float8_e4m3fn), _array(*groups, -(-N // 128), K // 128, dtype=np.float32)

    shapes = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
    for M, (N, K) in itertools.product((64, 128, 4096), shapes):
        yield f"dense-{_spelled(M, N, K)}"
        fp8.gemm_fp8_fp8_bf16_nt(left(M, K=K), right(N=N, K=K), _array(M, N))
    for N, K in shapes[-2:]:
        yield f"contiguous-{_spelled(N, K)}"
        groups = np.zeros(32768, np.int32)
        fp8.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(left(32768, K=K), right(4, N=N, K=K), _array(32768, N), groups)
        yield f"masked-{_spelled(N, K)}"
        counts = np.zeros(4, np.int32)
        fp8.m_grouped_gemm_fp8_fp8_bf16_nt_masked(left(4, 256, K=K), right(4, N=N, K=K), _array(4, 256, N), counts, 256)
    yield "contiguous-bf16"
    fp8.m_grouped_bf16_gemm_nt_contiguous(_array(32768, K), _array(4, N, K), _array(32768, N), groups)
    for cast in (fp8.per_token_cast_to_fp8, fp8.per_block_cast_to_fp8):
        yield cast.__name__
        cast(_array(4096, 7168))


def inductor() -> Iterator[str]:
    """The GEMMs of `torch.compile(backend="tilec")`, with the cost model's choice of tiles."""
    import torch

    import tilec.inductor

    def tensor(*shape: int, dtype: Any = torch.bfloat16) -> Any:
        return torch.empty(shape, dtype=dtype)

    def linear(tokens: int, outputs: int = 4096) -> tuple[Any, Any]:
        return tensor(tokens, 4096), tensor(outputs, 4096).T

    def scaled(*tensors: Any) -> Any:
        return torch._scaled_mm(*tensors, out_dtype=torch.bfloat16)

    bytes_by_bytes = tensor(4096, 4096, dtype=torch.float8_e4m3fn), tensor(4096, 4096, dtype=torch.float8_e4m3fn).T
    cases = {
        **{f"mm-{tokens}": (torch.mm, *linear(tokens)) for tokens in (1, 16, 128, 4096)},
        "mm-narrow": (torch.mm, *linear(64, 128)),
        "bias-gelu": (lambda a, b, c: torch.nn.functional.gelu(torch.addmm(c, a, b)), *linear(4096), tensor(4096)),
        "residual": (lambda a, b, c: a @ b + c, *linear(4096), tensor(4096, 4096)),
        "gated": (lambda a, b, c: torch.nn.functional.silu(a @ b) * c, *linear(128, 14336), tensor(128, 14336)),
        "bmm": (torch.bmm, tensor(32, 512, 128), tensor(32, 128, 512)),
        "scaled-rows": (scaled, *bytes_by_bytes, torch.empty(4096, 1), torch.empty(1, 4096)),
        "scaled-blocks": (scaled, *bytes_by_bytes, torch.empty(32, 4096).T, torch.empty(32, 32).T),
        "grouped-depth": (
            torch._grouped_mm,
            tensor(8192, 2048).T,
            tensor(8192, 4096),
            torch.zeros(8, dtype=torch.int32),
        ),
        "grouped": (torch._grouped_mm, tensor(8192, 4096), tensor(8, 2048, 4096).mT, torch.zeros(8, dtype=torch.int32)),
    }
    for name, (function, *tensors) in cases.items():
        yield name
        torch.compiler.reset()
        torch.compile(function, backend=tilec.inductor.backend, options={"tilec.tune": False})(*tensors)


def main(suite: str, output: str) -> None:
    os.environ.update(TILEC_BACKEND="interp", TORCHINDUCTOR_COMPILE_THREADS="1")
    os.environ.update(TORCHINDUCTOR_FX_GRAPH_CACHE="0", TORCHINDUCTOR_AUTOGRAD_CACHE="0")  # They hold chosen tiles.
    recorder = Recorder()
    recorder.watch_tilec()
    for target in TARGETS:
        os.environ["TILEC_TARGET"] = target
        for label in globals()[suite]():
            recorder.label = label
    if recorder.skipped:
        sys.exit("\n".join(recorder.skipped))
    launches.write(Path(output), recorder.launches)


if __name__ == "__main__":
    main(*sys.argv[1:])
