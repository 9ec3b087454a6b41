"""Each loop's arrays, its exact result, and the library that it is compared with."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness.cases import Case, Launch, Library, Tensors
from tilec import cdiv

Config = tuple[int, ...]
"""The tile's sizes, then warps and stages."""
_LOG2_E, _GROUP = 1.4426950408889634, 128


def _launches(
    kernel: str,
    arguments: tuple[Any, ...],
    types: Mapping[str, str],
    tile_names: Sequence[str],
    grids: Mapping[Config, tuple[int, ...]],
) -> dict[str, list[Launch | Library]]:
    def launch(compiler: str, config: Config) -> Launch:
        *tile, warps, stages = config
        keywords = dict(zip(tile_names, tile, strict=True), num_warps=warps, num_stages=stages)
        keywords["SPELLING"] = arguments[-1]
        label = f"{'x'.join(map(str, tile))} w{warps} s{stages}"
        return Launch(compiler, kernel, grids[config], arguments[:-1], keywords, label, False, types, "loops")

    return {compiler: [launch(compiler, config) for config in grids] for compiler in ("tilec", "triton")}


def attention_backward(spelling: str, heads: int = 64, length: int = 4096, head: int = 128) -> Case:
    scale, shape = head**-0.5, (1, heads, length, head)

    def tensors(device: str) -> Tensors:
        made = {name: torch.randn(shape, device=device, dtype=torch.bfloat16) for name in ("q", "k", "v", "dout")}
        out, exact = (torch.zeros(3, *shape[1:], device=device) for _ in range(2))
        lse, mean = (torch.empty(heads, length, device=device) for _ in range(2))
        for index in range(heads):
            q, k, v, dout = (made[name][0, index].float().requires_grad_() for name in ("q", "k", "v", "dout"))
            mixed = torch.softmax(scores := q @ k.T * scale, 1) @ v
            lse[index], mean[index] = scores.detach().logsumexp(1) * _LOG2_E, (mixed * dout).detach().sum(1)
            exact[:, index] = torch.stack(torch.autograd.grad(mixed, (q, k, v), dout))
        return made | dict(zip(("dq", "dk", "dv"), out), out=out, exact=exact, lse=lse, mean=mean)

    def cudnn(t: dict[str, Any]) -> Any:
        if "graph" not in t:
            inputs = [t[name].detach().requires_grad_() for name in "qkv"]
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                t["graph"] = torch.nn.functional.scaled_dot_product_attention(*inputs), inputs
        return torch.autograd.grad(*t["graph"], t["dout"], retain_graph=True)

    configs = [(64, 128, 8, 2), (64, 128, 8, 3), (32, 128, 8, 3), (64, 64, 4, 2)]
    arrays = "q", "k", "v", "dout", "lse", "mean", "dq", "dk", "dv"
    peers = _launches(
        "attention_backward",
        (*arrays, length, scale, spelling),
        dict.fromkeys(arrays[4:], "float32"),
        ("D", "BM", "BN"),
        {(head, *config): (length // config[1], heads) for config in configs},
    )
    peers["library"] = [Library("cuDNN", cudnn, is_checked=False)]
    work = 10e-12 * heads * length**2 * head
    return Case("loops", f"attention backward, {spelling}", "TFLOP/s", work, tensors, lambda t: t["exact"], peers)


def block_scaled(spelling: str, by_rows: bool, M: int = 4096, N: int = 7168, K: int = 16384) -> Case:
    steps = K // _GROUP

    def tensors(device: str) -> Tensors:
        a, b = ((torch.randn(rows, K, device=device) * 128).clamp(-448, 448).to(torch.float8_e4m3fn) for rows in (M, N))
        by_steps, b_scales = (1000 ** -torch.rand(size, device=device) for size in ((steps, M), (N // _GROUP, steps)))
        a_scales = by_steps.T.contiguous() if by_rows else by_steps.T
        out = torch.empty(M, N, dtype=torch.bfloat16, device=device)
        return {"a": a, "b": b, "a_scales": a_scales, "by_steps": by_steps, "b_scales": b_scales, "out": out}

    def reference(t: Tensors) -> Any:
        b_scales = t["b_scales"].repeat_interleave(_GROUP, 0).repeat_interleave(_GROUP, 1)
        return (t["a"].float() * t["a_scales"].repeat_interleave(_GROUP, 1)) @ (t["b"].float() * b_scales).T

    def cublas(t: Tensors) -> Any:
        scales = t["by_steps"].T, t["b_scales"].T
        return torch._scaled_mm(t["a"], t["b"].T, *scales, out_dtype=torch.bfloat16, out=t["out"])

    peers = _launches(
        "block_scaled",
        ("a", "b", "a_scales", "b_scales", "out", M, N, K, *((steps, 1) if by_rows else (1, M)), spelling),
        {"a": "float8_e4m3fn", "b": "float8_e4m3fn", "a_scales": "float32", "b_scales": "float32"},
        ("BM", "BN"),
        dict.fromkeys([(128, 128, 8, 3), (128, 128, 8, 4), (128, 128, 4, 3)], (cdiv(M, 128), cdiv(N, 128))),
    )
    peers["library"] = [Library("cuBLAS", cublas)]
    name = f"block-scaled fp8, scales by {'rows' if by_rows else 'columns'}, {spelling}"
    return Case("loops", name, "TFLOP/s", 2e-12 * M * N * K, tensors, reference, peers)


def four_bit(spelling: str, M: int, N: int = 8192, K: int = 8192) -> Case:
    def tensors(device: str) -> Tensors:
        a, scales = (torch.randn(size, device=device, dtype=torch.bfloat16) for size in ((M, K), (K // _GROUP, N)))
        packed = torch.randint(0, 256, (N, K // 2), dtype=torch.uint8, device=device)
        codes = torch.stack([packed & 15, packed >> 4], 2).reshape(N, K)
        weights = (codes.to(torch.bfloat16) - 8) * scales.T.repeat_interleave(_GROUP, 1)
        return {"a": a, "packed": packed, "scales": scales, "weights": weights, "out": a.new_empty(M, N)}

    thin = [(16, 32, 128, 2, 4), (16, 32, 128, 2, 8), (16, 64, 128, 4, 4), (16, 64, 128, 4, 8), (16, 32, 128, 4, 4)]
    configs = thin if M <= 16 else [(128, 128, 64, 8, 4), (256, 128, 64, 8, 3), (128, 128, 128, 8, 3)]
    peers = _launches(
        "four_bit",
        ("a", "packed", "scales", "out", M, N, K, spelling),
        {"packed": "uint8"},
        ("BM", "BN", "BK"),
        {config: (cdiv(M, config[0]), N // config[1]) for config in configs},
    )
    peers["library"] = [Library("cuBLAS in bf16", lambda t: torch.mm(t["a"], t["weights"].T, out=t["out"]))]
    name, work = f"4-bit weights, {M} rows, {spelling}", 2e-12 * M * N * K
    return Case("loops", name, "TFLOP/s", work, tensors, lambda t: t["a"].float() @ t["weights"].float().T, peers)


def cases() -> Iterator[Case]:
    yield from map(attention_backward, ("keys down", "queries down"))
    yield block_scaled("one after the other", by_rows=True)
    yield block_scaled("one after the other", by_rows=False)
    yield block_scaled("multiplied first", by_rows=True)
    for rows in 16, 4096:
        yield from (four_bit(spelling, rows) for spelling in ("shifted", "interleaved"))
