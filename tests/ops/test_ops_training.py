"""The ops as PyTorch operators: results and gradients against float64, `opcheck`, compilation and autocast."""

import functools
import itertools

import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import on_hopper
from tilec import ops
from tilec.ops import fp8

torch = pytest.importorskip("torch")
F = torch.nn.functional
TOLERANCES = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype).requires_grad_()


def assert_like_float64(ours, exact, *inputs):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    got, wanted = (each if isinstance(each, tuple) else (each,) for each in (ours(*inputs), exact(*wide)))
    slopes = [torch.randn_like(x) * x.isfinite() for x in got]
    got += torch.autograd.grad(got, inputs, slopes)
    wanted += torch.autograd.grad(wanted, wide, [slope.double() for slope in slopes])
    for mine, right in zip(got, wanted, strict=True):
        scale = right.nan_to_num(0, 0, 0).abs().max().item() if right.numel() else 0
        torch.testing.assert_close(mine.double(), right, rtol=0, atol=TOLERANCES[inputs[0].dtype] * scale + 1e-7)


@pytest.mark.parametrize("shape", [(3, 5, 24), (2, 1100), (0, 8)])
def test_rows(backend, shape):
    x, weight, bias = leaf(*shape), leaf(shape[-1]), leaf(shape[-1], dtype=torch.float32)
    assert_like_float64(ops.softmax, lambda x: x.softmax(-1), x)
    assert_like_float64(ops.layer_norm, lambda x, w, b: F.layer_norm(x, shape[-1:], w, b), x, weight, bias)
    assert_like_float64(
        lambda x, w: x + ops.rms_norm(x, w), lambda x, w: x + F.rms_norm(x, shape[-1:], w, 1e-6), x, weight
    )


@pytest.mark.parametrize("shape", [(3, 9000), (2, 140_000), (5000, 3)])
def test_very_wide_and_very_many_rows(interp, shape):
    x, weight, bias = (leaf(*each, dtype=torch.float32) for each in (shape, shape[-1:], shape[-1:]))
    assert_like_float64(ops.softmax, lambda x: x.softmax(-1), x)
    assert_like_float64(
        lambda x, w, b: ops.layer_norm(x, w, b, eps=0.1),
        lambda x, w, b: F.layer_norm(x, shape[-1:], w, b, 0.1),
        x,
        weight,
        bias,
    )
    assert_like_float64(lambda x: ops.rms_norm(x, eps=0.1), lambda x: F.rms_norm(x, shape[-1:], eps=0.1), x)


@on_hopper
def test_a_cluster_finds_the_gradient_of_a_wide_norm(backend):
    x, weight, bias = leaf(3, 12_000), leaf(12_000), leaf(12_000)
    assert_like_float64(ops.layer_norm, lambda x, w, b: F.layer_norm(x, (12_000,), w, b), x, weight, bias)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(backend, reduction):
    targets = torch.tensor([4099, -100, 0, 17])
    ours, exact = (
        lambda x, f=f: f(x[:, :4100], targets, reduction=reduction) for f in (ops.cross_entropy, F.cross_entropy)
    )
    assert_like_float64(ours, exact, leaf(4, 4200))


def test_a_row_of_huge_logits_keeps_its_gradient(interp):
    logits, targets = torch.full((2, 3), -1e9, requires_grad=True), torch.tensor([2, 0])
    assert_like_float64(*(lambda x, f=f: f(x, targets) for f in (ops.cross_entropy, F.cross_entropy)), logits)


def test_targets_that_are_no_class(interp):
    logits = torch.zeros(3, 4)
    assert ops.cross_entropy(logits, torch.tensor([4, -1, 2]), reduction="none").isnan().tolist() == [True, True, False]
    assert ops.cross_entropy(logits, torch.tensor([1, 1, 1]), ignore_index=1) == 0


@pytest.mark.parametrize(("left", "right"), [((2, 600, 16), (16, 24)), ((3, 1, 8, 16), (2, 16, 24))])
def test_matmul(interp, left, right):
    assert_like_float64(
        lambda a, b, c: ops.matmul(a, b, bias=c), lambda a, b, c: a @ b + c, leaf(*left), leaf(*right), leaf(24)
    )


def exact_attention(q, k, v, causal=False, window=(None, None), softcap=None, scale=None):
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    gap = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None] - (k.shape[-2] - q.shape[-2])
    behind, ahead = (1e9 if side is None else side for side in window)
    is_seen = (gap >= -behind) & (gap <= (0 if causal else ahead))
    has_key = is_seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~is_seen & has_key, -torch.inf)
    return scores.softmax(-1) * has_key @ v, scores.logsumexp(-1).masked_fill(~has_key[:, 0], -torch.inf)


def check_attention(queries, keys, size, **options):
    inputs = leaf(2, 2, queries, size), leaf(2, 1, keys, size), leaf(2, 1, keys, size)
    assert_like_float64(
        lambda *x: ops.attention(*x, **options, return_lse=True), lambda *x: exact_attention(*x, **options), *inputs
    )


@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (70, 300), (260, 130), (5, 0)])
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, "scale": -0.2}, {"causal": True, "window": (70, None), "softcap": 1.5}, {"window": (3, 90)}],
)
def test_attention(interp, queries, keys, options):
    check_attention(queries, keys, 24, **options)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (40, 9), "softcap": 2.0}])
def test_both_backwards_of_a_wide_head(interp, options, deterministic):
    inputs = leaf(1, 4, 150, 80), leaf(1, 2, 170, 80), leaf(1, 2, 170, 80)
    ours = functools.partial(ops.attention, deterministic=deterministic, **options)
    assert_like_float64(ours, lambda *x: exact_attention(*x, **options)[0], *inputs)


def test_attention_is_lowered(backend):
    check_attention(20, 70, 256 if backend.endswith("90a") else 64, causal=True, window=(40, None), softcap=5.0)


def test_a_ragged_batch(backend):
    causal = backend.endswith("90a")
    query_ends, key_ends = torch.tensor([2, 72, 72, 75, 84]), torch.tensor([0, 66, 70, 70, 90], dtype=torch.int32)

    def one_by_one(q, k, v):
        out = torch.zeros_like(q)
        for (a, b), (c, d) in zip(itertools.pairwise(query_ends), itertools.pairwise(key_ends)):
            out[a:b] = exact_attention(*(x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d])), causal)[0].transpose(
                0, 1
            )
        return out

    def ours(*inputs):
        return ops.attention(*inputs, causal=causal, cu_seqlens_q=query_ends, cu_seqlens_k=key_ends)

    assert_like_float64(ours, one_by_one, leaf(87, 2, 16), leaf(93, 1, 16), leaf(93, 1, 16))


def test_lengths_out_of_range_stay_inside_the_arrays(interp):
    q, ends = leaf(100, 1, 16), torch.tensor([-5, 2**40, 30, 7, 90, -(2**40)])
    ops.attention(q, q, q, causal=True, cu_seqlens_q=ends, cu_seqlens_k=ends.flip(0)).sum().backward()
    assert q.grad.shape == q.shape


@tilec.jit
def relu(tile):
    return tl.maximum(tile, 0)


def every_op():
    """By operator: the public call, its inputs, and the operator's arguments after those."""
    x, weight, q = leaf(6, 128), leaf(128), leaf(1, 2, 9, 16)
    table, lengths = torch.tensor([[1, 0]]), torch.tensor([7])
    with torch.no_grad():
        cache, (packed, scales) = leaf(2, 4, 1, 16).detach(), ops.pack_weights(x)
    return {
        "softmax": (ops.softmax, [x], []),
        "layer_norm": (ops.layer_norm, [x, weight, weight * 2], [1e-5]),
        "rms_norm": (ops.rms_norm, [x, weight], [1e-6]),
        "cross_entropy": (ops.cross_entropy, [x, torch.arange(6)], [-100, "mean"]),
        "matmul": (ops.matmul, [x, leaf(128, 8)], [None] * 3),
        "attention": (ops.attention, [q, q * 2, q + 1], [None] * 6),
        "paged_attention": (ops.paged_attention, [q[:, :, 0].detach(), cache, cache, table, lengths], [None] * 3),
        "packed_matmul": (ops.packed_matmul, [x.detach(), packed, scales], [None]),
        "pack_weights": (ops.pack_weights, [x.detach()], [4, 128]),
        "cast_to_fp8": (fp8.per_token_cast_to_fp8, [x.detach()], [True]),
    }


@pytest.mark.parametrize(
    "name",
    "softmax layer_norm rms_norm cross_entropy matmul attention paged_attention packed_matmul pack_weights".split(),
)
def test_opcheck(interp, name):
    _, inputs, rest = every_op()[name]
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    torch.library.opcheck(getattr(torch.ops.tilec, name), (*inputs, *rest))


def test_all_of_them_compile_into_one_graph(interp):
    calls = [(function, inputs) for function, inputs, _ in every_op().values()]
    calls.append((lambda a, b: ops.matmul(a, b, epilogue=relu), [leaf(4, 8), leaf(8, 8)]))
    left, right, out = (
        fp8.per_token_cast_to_fp8(torch.randn(4, 128)),
        torch.randn(16, 128),
        torch.zeros(4, 16).bfloat16(),
    )

    def everything():
        fp8.gemm_fp8_fp8_bf16_nt(left, fp8.per_block_cast_to_fp8(right), product := out.clone())
        return product, [function(*inputs) for function, inputs in calls]

    torch.testing.assert_close(
        torch.compile(everything, fullgraph=True, backend="aot_eager")(), everything(), rtol=0, atol=0
    )


def test_autocast(interp):
    a, b = leaf(1, 1, 4, 16, dtype=torch.float32), leaf(16, 16, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = ops.attention(ops.matmul(a, b), a, a)
    mixed.sum().backward()
    assert (mixed.dtype, b.grad.dtype) == (torch.bfloat16, torch.float32)


def test_a_result_written_to_out_has_its_gradient(interp):
    a, b, out = leaf(4, 8), leaf(8, 8), torch.empty(4, 8)
    ops.matmul(a, b, out=out).sum().backward()
    torch.testing.assert_close(a.grad, b.detach().float().sum(1).half().expand(4, 8))


def grouped(x):
    out = torch.empty(6, 6, dtype=torch.bfloat16)
    fp8.m_grouped_bf16_gemm_nt_contiguous(x.bfloat16(), x.bfloat16()[None], out, torch.zeros(6, dtype=torch.int32))
    return out


@pytest.mark.parametrize(
    "function",
    [lambda x: ops.matmul(x, x.T, epilogue=relu), lambda x: ops.packed_matmul(x, *ops.pack_weights(x)), grouped],
)
def test_asking_for_a_gradient_that_does_not_exist_raises(interp, function):
    result = function(leaf(6, 128))
    with pytest.raises(tilec.LaunchError, match="has no gradient for"):
        result.sum().backward()
