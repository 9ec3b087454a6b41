"""Each problem builds a call for tilec and one for each peer, and says what tilec's result is compared with."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilec import ops
from tilec.ops import fp8

Built = tuple[list[Callable[[], Any]], Callable[[Any], Iterable[tuple[Any, Any]]]]
"""The calls, and what pairs a sample of the first one's result with the same in float64."""
normal = partial(torch.randn, dtype=torch.bfloat16)


class Problem(NamedTuple):
    table: str
    name: str
    unit: str
    work: float | None
    """Divided by seconds, it gives the unit."""
    peers: tuple[str, ...]
    build: Callable[[], Built]
    tolerance: float = 2e-2
    """Of the relative error."""


@cache
def _copy_of(traffic: int) -> Callable[[], Any]:
    """It reads and writes this many bytes in all. A kernel does it, since a graph's own copies are slower."""
    source = normal(traffic // 4)
    return partial(torch.neg, source, out=torch.empty_like(source))


def _with_gradients(function: Callable[..., Any], inputs: list[Any], slope: Any) -> tuple[Any, ...]:
    return (result := function(*inputs)).detach(), *torch.autograd.grad(result, inputs, slope)


def _widened(tensors: Iterable[Any]) -> list[Any]:
    return [each.detach().double().requires_grad_() for each in tensors]


def _attention(shape: tuple[int, ...], causal: bool) -> Built:
    *inputs, slope = (normal(shape, requires_grad=True) for _ in range(4))
    plain = partial(F.scaled_dot_product_attention, is_causal=causal)

    def compared(got: Any) -> Any:
        *wide, its_slope = _widened(each[-1, -1] for each in (*inputs, slope))
        return zip((each[-1, -1] for each in got), _with_gradients(plain, wide, its_slope))

    cudnn = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(plain) if slope.is_cuda else plain
    functions = partial(ops.attention, causal=causal), partial(ops.attention, causal=causal, deterministic=True), cudnn
    return [partial(_with_gradients, function, inputs, slope.detach()) for function in functions], compared


def _decoding(batch: int, length: int, page: int, heads: int, is_latent: bool) -> Built:
    pages = batch * length // page
    caches = [normal(pages, page, 576)] if is_latent else [normal(pages, page, 8, 128) for _ in range(2)]
    q, table = normal(batch, heads, caches[0].shape[-1]), torch.randperm(pages).view(batch, -1).int()
    attend = partial(ops.latent_attention, scale=576**-0.5) if is_latent else ops.paged_attention

    def compared(got: Any) -> Any:
        k, v = (caches[at][table[-1]].double().view(length, -1, q.shape[-1]).transpose(0, 1) for at in (0, -1))
        weights = (q[-1].double().view(len(k), -1, q.shape[-1]) @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
        yield got[-1], (weights @ v[..., : got.shape[-1]]).flatten(0, 1)

    ours = partial(attend, q, *caches, table, torch.full((batch,), length, dtype=torch.int32))
    return [ours, _copy_of(sum(cache.nbytes for cache in caches))], compared


def _matmul(M: int, N: int, K: int) -> Built:
    a, b = normal(M, K), normal(N, K).T
    return [partial(ops.matmul, a, b), partial(torch.mm, a, b)], lambda got: [(got, a.double() @ b.double())]


def _packed(rows: int, size: int, bits: int) -> Built:
    a, weights = normal(rows, size), normal(size, size)
    packed, scales = ops.pack_weights(weights, bits=bits)

    def compared(got: Any) -> Any:
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1) if bits == 4 else packed
        yield got, a.double() @ ((codes.double() - 2 ** (bits - 1)) * scales.repeat_interleave(128, 1)).T

    return [partial(ops.packed_matmul, a, packed, scales), partial(F.linear, a, weights)], compared


def _rows(name: str, count: int, width: int, passes: int, backward: bool) -> Built:
    x, weight, bias = (normal(shape, requires_grad=backward) for shape in ((count, width), width, width))
    targets = torch.randint(width, (count,))
    ours, theirs, inputs = {
        "softmax": (ops.softmax, lambda x: x.softmax(-1), [x]),
        "rms_norm": (ops.rms_norm, lambda x, w: F.rms_norm(x, (width,), w, 1e-6), [x, weight]),
        "layer_norm": (ops.layer_norm, lambda x, w, b: F.layer_norm(x, (width,), w, b), [x, weight, bias]),
        "cross_entropy": (lambda x: ops.cross_entropy(x, targets), lambda x: F.cross_entropy(x, targets), [x]),
    }[name]
    slope = torch.randn_like(ours(*inputs)) if backward else None

    def call_of(function: Any, inputs: list[Any]) -> Callable[[], Any]:
        if not backward:
            return lambda: [function(*inputs)]
        result = function(*inputs)
        return partial(torch.autograd.grad, result, inputs, slope.to(result.dtype), retain_graph=True)

    calls = [call_of(ours, inputs), call_of(theirs, inputs), _copy_of(passes * x.nbytes)]
    return calls, lambda got: zip(got, call_of(theirs, _widened(inputs))())


def _quantised(weights: Any) -> tuple[Any, Any]:
    data, scales = fp8.per_block_cast_to_fp8(weights.flatten(0, 1))
    return data.view(weights.shape), scales.unflatten(0, (len(weights), -1))


def _experts(tokens: int, count: int, width: int, hidden: int, top: int, is_fp8: bool) -> Built:
    x, weights = normal(tokens, width), [normal(count, 2 * hidden, width) / 32, normal(count, width, hidden) / 32]
    shares, chosen = torch.rand(tokens, count).topk(top)

    def compared(got: Any) -> Any:
        first, second = (each[chosen[-1]].double() for each in weights)
        gate, up = (first @ x[-1].double()).chunk(2, -1)
        exact = shares[-1].double() @ (second @ (F.silu(gate) * up)[..., None])[..., 0]
        yield got[-1], exact

    return [
        partial(ops.mixture_of_experts, x, *(map(_quantised, weights) if is_fp8 else weights), chosen, shares)
    ], compared


def _grouped(groups: int, rows: int, N: int, K: int) -> Built:
    a, b, out = normal(groups * rows, K), normal(groups, N, K), normal(groups * rows, N)
    indices = torch.arange(groups, dtype=torch.int32).repeat_interleave(rows)
    ours, theirs = (
        partial(fp8.m_grouped_bf16_gemm_nt_contiguous, a, b, out, indices),
        partial(torch.bmm, a.view(groups, rows, K), b.mT),
    )
    return [ours, theirs], lambda _: [(out[-rows:], a[-rows:].double() @ b[-1].double().T)]


def _quantiser(size: int, rows_of_a_scale: int) -> Built:
    x, cast = normal(size, size), fp8.per_token_cast_to_fp8 if rows_of_a_scale == 1 else fp8.per_block_cast_to_fp8

    def compared(got: Any) -> Any:
        scales = got[1].repeat_interleave(rows_of_a_scale, 0).repeat_interleave(128, 1)
        yield got[0].double(), (x / scales).to(torch.float8_e4m3fn).double()

    return [partial(cast, x), _copy_of(3 * x.numel())], compared


def problems(tiny: bool) -> Iterator[Problem]:
    """`tiny` keeps the names, and shrinks the arrays for the interpreter."""

    def size(full: int, small: int) -> int:
        return small if tiny else full

    for head, causal, length in itertools.product((64, 128), (False, True), (2048, 4096, 16384)):
        shape = size(16384 // length, 1), size(2048 // head, 1), size(length, 64), head
        work = 14e-12 * 16384 * 2048 * length / (1 + causal)
        table, peers = (
            f"attention, forward and backward, head {head}{', causal' * causal}",
            ("tilec", "tilec-deterministic", "cudnn"),
        )
        yield Problem(table, f"length {length}", "TFLOP/s", work, peers, partial(_attention, shape, causal))
    for (kind, heads, page), (batch, length) in itertools.product(
        (("paged", 32, 16), ("latent", 16, 64), ("latent", 128, 64)), ((1, 65536), (8, 8192), (128, 512), (128, 4096))
    ):
        length //= 4 if kind == "paged" and batch < 128 else 1
        work = 1e-9 * batch * length * (4096 if kind == "paged" else 1152)
        build = partial(_decoding, size(batch, 1), size(length, 128), page, heads, kind == "latent")
        yield Problem(f"{kind} decoding, {heads} heads", f"{batch} x {length}", "GB/s", work, ("tilec", "copy"), build)
    for shape in (2304, 2048, 8192), (2560, 4096, 14336), (4352, 4096, 4096), (3000, 5000, 2504):
        build, name = partial(_matmul, *(size(n, 32) for n in shape)), "x".join(map(str, shape))
        yield Problem(
            "matmul with a partial wave", name, "TFLOP/s", 2e-12 * math.prod(shape), ("tilec", "cublas"), build
        )
    for bits, rows in itertools.product((4, 8), (1, 16, 4096)):
        build = partial(_packed, size(rows, 2), size(8192, 128), bits)
        yield Problem(f"{bits}-bit weights, 8192 x 8192", f"{rows} rows", "µs", None, ("tilec", "cublas"), build)
    names = "softmax", "rms_norm", "layer_norm", "cross_entropy"
    for name, backward, width in itertools.product(names, (False, True), (1024, 8192, 32768, 131072)):
        passes = 2 + backward - (name == "cross_entropy")
        build = partial(_rows, name, size(2**26 // width, 2), size(width, 64), passes, backward)
        case = f"{'backward' if backward else 'forward'}, rows of {width}"
        yield Problem(name, case, "GB/s", 2e-9 * passes * 2**26, ("tilec", "torch", "copy"), build)
    for is_fp8 in (False, True):
        build = partial(_experts, *((4, 4, 128, 128, 2) if tiny else (4096, 128, 2048, 768, 8)), is_fp8)
        work, table = 6e-12 * 4096 * 8 * 2048 * 768, f"experts, {'fp8' if is_fp8 else 'bf16'}"
        tolerance = 0.1 if is_fp8 else 2e-2  # The reference does not round its weights or activations to fp8.
        yield Problem(table, "8 of 128, 4096 tokens", "TFLOP/s", work, ("tilec",), build, tolerance)
    build = partial(_grouped, size(8, 2), size(4096, 128), size(4096, 128), size(7168, 128))
    yield Problem("grouped bf16", "8 of 4096x4096x7168", "TFLOP/s", 16e-12 * 4096**2 * 7168, ("tilec", "cublas"), build)
    for name, rows in (("by token", 1), ("by block", 128)):
        yield Problem(
            "quantising", name, "GB/s", 3e-9 * 8192**2, ("tilec", "copy"), partial(_quantiser, size(8192, 128), rows)
        )
