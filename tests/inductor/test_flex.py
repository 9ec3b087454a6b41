"""FlexAttention on tilec's kernels, against PyTorch's own in float64."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import tilec.inductor
from tilec.runtime import driver

DEVICE = "cuda" if driver.has_gpu() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore")


def with_the_pass(function):
    """With no GPU, Inductor has no template to fall back on, so only the pass runs."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    from tilec.inductor.flex.rewrite import take_attention

    def compile_graph(module, _):
        take_attention(module.graph)
        module.recompile()
        return make_boxed_func(module)

    backend = (
        "tilec" if DEVICE == "cuda" else aot_autograd(fw_compiler=compile_graph, decompositions=select_decomp_table())
    )
    return torch.compile(function, backend=backend)


@pytest.fixture(autouse=True)
def anywhere(monkeypatch):
    if DEVICE == "cuda":
        monkeypatch.delenv("TILEC_BACKEND")
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    torch.compiler.reset()


def check(score_mod=None, mask_mod=None, queries=256, keys=256, sizes=(32, 32), block=128, dynamic=False, **options):
    shapes = (2, queries, 2, sizes[0]), (2, keys, 1, sizes[0]), (2, keys, 1, sizes[1])
    inputs = [torch.randn(shape, device=DEVICE).half().transpose(1, 2).requires_grad_() for shape in shapes]
    mask = mask_mod and flex.create_block_mask(mask_mod, 2, 2, queries, keys, DEVICE, block)

    def attend(q, k, v):
        out, lse = flex.flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_lse=True, **options)
        return out + lse.clamp(min=-100)[..., None] / 8

    for x in inputs * dynamic:
        torch._dynamo.maybe_mark_dynamic(x, 2)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    got, wanted = with_the_pass(attend)(*inputs), attend(*wide)
    slope = torch.randn_like(got)
    pairs = zip(
        (got, *torch.autograd.grad(got, inputs, slope)), (wanted, *torch.autograd.grad(wanted, wide, slope.double()))
    )
    for mine, right in pairs:
        torch.testing.assert_close(mine.double(), right, rtol=0, atol=4e-3 * right.abs().max().item())
    return {each.name: each.reason or each.runner for each in tilec.inductor.report().attention}


BOTH = {"flex_attention": "tilec", "flex_attention_backward": "tilec"}


def causal(b, h, q, k):
    return q >= k


@pytest.mark.parametrize(
    "options",
    [
        {"queries": 130, "keys": 70, "scale": -0.3},
        {"mask_mod": causal, "queries": 200, "keys": 330, "sizes": (48, 32), "block": 64},
        {"mask_mod": lambda b, h, q, k: (q - k) % 5 + (k - q) // 7 > h + b + 20, "queries": 300, "block": 256},
    ],
)
def test_shapes_and_masks(options):
    assert check(**options) == BOTH


@pytest.mark.parametrize("backend", ["interp", "sim"])
def test_mods_that_read_tensors(backend, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setenv("TILEC_BACKEND", backend)
    with torch.device(DEVICE):
        document, bias, cap = torch.arange(512).view(2, 256) // 100, torch.randn(2, 256), torch.tensor(3.0)

    def score_mod(score, b, h, q, k):
        return cap * torch.tanh(score / cap) + bias[h, k - q] + torch.where(q > k, torch.exp2(-(h + 1) / 2), 0)

    assert check(score_mod, lambda b, h, q, k: (q >= k) & (document[b][q] == document[b, k])) == BOTH


def test_a_huge_fill_is_subtracted_before_it_is_scaled():
    """Scaled first, it would overflow. Fused with the subtraction, its rounding would."""
    q, k, v = torch.randn(3, 1, 1, 128, 16, device=DEVICE).half()

    def score_mod(score, b, h, i, j):
        return torch.where(i > 5, score, torch.finfo(torch.float32).min)

    out = with_the_pass(lambda *x: flex.flex_attention(*x, lambda score, *at: score_mod(score.float(), *at)))(q, k, v)
    torch.testing.assert_close(out[0, 0, 0], v[0, 0].mean(0), atol=1e-3, rtol=0)
    assert [each.runner for each in tilec.inductor.report().attention] == ["tilec"]


def test_constants_mean_what_they_did_in_the_block_mask():
    tenths = torch.full((128,), 0.1, device=DEVICE).bfloat16()
    assert check(None, lambda b, h, q, k: (tenths[k] <= 0.1) & (q >= k), 128, 128) == BOTH
    reasons = check(None, lambda b, h, q, k: (q >= k) & (q - k < 2**40), 128, 128)
    assert all("does not fit int32" in reason for reason in reasons.values())


def test_lengths_that_vary():
    assert check(queries=200, keys=140, dynamic=True) == BOTH


def test_what_it_cannot_run_stays_with_inductor():
    reasons = check(lambda score, *place: torch.atan(score), causal, 128, 128)
    assert len(reasons) == 2 and all("a mod uses aten.atan" in reason for reason in reasons.values())


def test_a_captured_tensor_with_a_gradient_keeps_the_backward_template():
    bias = torch.randn(128, device=DEVICE, requires_grad=True)
    reasons = check(lambda score, b, h, q, k: score + bias[k], None, 128, 128)
    assert reasons == BOTH | {"flex_attention_backward": "a captured tensor needs a gradient"}
