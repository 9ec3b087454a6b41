"""Which nodes become an epilogue, and that the graph then means what it did."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from tests.inductor.support import BF16, FP16, assert_same, calls, integers
from tilec.inductor import fusion, report
from tilec.inductor.graph_pass import GemmPass

WHOLLY_FUSED = {
    "residual": (lambda y, x: y + x, (2, 6, 16)),
    "by row": (lambda y, x: y * x, (2, 6, 1)),
    "by column": (lambda y, x: torch.sub(x, y, alpha=2), (16,)),
    "by batch": (lambda y, x: y * x, (2, 1, 16)),
    "by position": (lambda y, x: y + x, (6, 16)),
    "by head": (lambda y, x: y.view(2, 6, 4, 4) * x, (6, 4, 1)),
    "by a scalar": (lambda y, x: y / x.exp2(), ()),
    "cast": (lambda y, x: (y.float() * 0.3 + x).half(), (16,)),
    "mask": (lambda y, x: torch.where((x > 0) & ~(y == 1), y, -float("inf")), (2, 6, 16)),
    "clamp": (lambda y, x: (1 - y).clamp(-3, 4).square().maximum(x), (16,)),
    "two outputs": (lambda y, x: (y, (y + x).relu(), y <= x), (16,)),
    "rounded constant": (lambda y, x: y * x / 10 == 0.1, (16,)),
    "rounded scalar": (lambda y, x: (y / 10 == (t := x.float() * 0 + 0.1), t < y / 10), ()),
}


@pytest.mark.parametrize("epilogue, shape", WHOLLY_FUSED.values(), ids=WHOLLY_FUSED)
def test_a_chain_becomes_one_call(rewritten, epilogue, shape):
    def model(a, w, x):
        return epilogue(a @ w, x)

    tensors = integers(2, 6, 8), integers(8, 16), integers(*shape)
    assert_same((compiled := rewritten(model))(*tensors), model(*tensors))
    assert calls(compiled.graphs[0]) == ["gemm"]


def test_functions_agree_with_eager_mode(rewritten):
    def model(a, w):
        y = (a @ w).float() / 4
        bounded = y.sin() + y.cos() + y.tanh() + y.erf() + y.sigmoid() + F.gelu(y, approximate="tanh") + F.silu(y)
        positive = y.abs() + 1
        logarithms = positive.log() + positive.log2() + positive.log1p() + (-positive).expm1()
        return (
            bounded,
            logarithms + positive.sqrt() + positive.rsqrt() + positive**1.5,
            y.floor() + y.ceil() + y.round(),
        )

    tensors = integers(8, 8), integers(8, 16)
    torch.testing.assert_close((compiled := rewritten(model))(*tensors), model(*tensors))
    assert calls(compiled.graphs[0]) == ["gemm"]


def test_nans_and_signed_zeros_survive(rewritten):
    def model(a, w, x):
        y = a @ w
        return (y + x).relu(), 1 / -(y * 0.0).abs(), y.minimum(x)

    tensors = integers(4, 8), integers(8, 8), torch.tensor([float("nan"), float("inf"), 0, 1] * 2, dtype=BF16)
    assert_same(rewritten(model)(*tensors), model(*tensors))


@pytest.mark.parametrize(
    "model, left, reason",
    [
        (lambda y, x: torch.atan(y + x), ["atan"], "atan is not among the operations"),
        (lambda y, x: y * x.long(), ["convert_element_type", "mul"], "mul works on int64"),
        (lambda y, x: y + x.expand(3, 8, 8), ["add"], "add broadcasts the product"),
        (lambda y, x: x.T + y * 2, ["add"], "add has a result that is not row-major"),
        (lambda y, x: y.view(4, 16) + x.view(4, 16), ["add"], "add has an input that is broadcast across"),
        (lambda y, x: torch.div(y, 2, rounding_mode="floor"), ["div"], "div is not among the operations"),
    ],
)
def test_the_report_says_what_ended_a_chain(rewritten, model, left, reason):
    tensors = integers(8, 8), integers(8, 8), integers(8, 8)
    compiled = rewritten(lambda a, w, x: model(a @ w, x))
    assert_same(compiled(*tensors), model(tensors[0] @ tensors[1], tensors[2]))
    assert [name for name in calls(compiled.graphs[0]) if name != "gemm"] == left
    assert reason in report().entries[0].reason


def test_a_chain_stops_short_of_a_norm(rewritten):
    def model(a, w, x):
        hidden = (a @ w + x).float()
        return hidden * hidden.square().mean(-1, keepdim=True).rsqrt()

    tensors = integers(8, 8), integers(8, 16), integers(8, 16)
    assert_same(rewritten(model)(*tensors), model(*tensors))
    assert report().entries[0].fused == ["add"]  # Going on would store fp32.


def test_no_node_is_moved_past_a_user_of_the_product(rewritten):
    def model(a, w, x):
        y = a @ w
        total = y.sum()
        return total, y * x.cumsum(0)

    tensors = integers(8, 8), integers(8, 8), integers(8, 8)
    assert_same((compiled := rewritten(model))(*tensors), model(*tensors))
    assert calls(compiled.graphs[0]) == ["gemm", "sum", "cumsum", "mul"]


def test_a_read_is_not_moved_past_a_write():
    def model(a, w, x):
        doubled = x * 2
        x.add_(1)
        y = a @ w + doubled
        a.zero_()
        return y * a.exp2()

    tensors = integers(8, 8), integers(8, 8), integers(8, 8)
    module = make_fx(model, tracing_mode="fake")(*tensors)
    GemmPass()(module.graph)
    module.recompile()
    assert_same(module(*[tensor.clone() for tensor in tensors]), model(*tensors))
    assert report().entries[0].fused == ["add"]


@pytest.mark.parametrize("place", ["mul", "add"])
@pytest.mark.parametrize("is_wait", [False, True])
def test_nothing_is_fused_across_streams(place, is_wait):
    a = integers(8, 8)
    graph = make_fx(lambda a: a * 2 + (a @ a).relu(), tracing_mode="fake")(a).graph
    (node,) = (node for node in graph.nodes if node.name == place)
    if is_wait:
        with graph.inserting_after(node if place == "mul" else node.prev):
            graph.call_function(torch.ops.streams.wait_event.default, (0, 0))
    else:
        node.meta["custom"] = {"stream": 1}
    GemmPass()(graph)
    assert "mul" in calls(graph) and ("add" in calls(graph)) == (place == "add")


def test_two_gemms_that_read_each_other(rewritten):
    def model(a, w, v):
        y, z = a @ w, a @ v
        return y.relu() * z, (z + 1) * y, (y + z) @ w

    tensors = integers(8, 8), integers(8, 8), integers(8, 8)
    assert_same((compiled := rewritten(model))(*tensors), model(*tensors))
    assert calls(compiled.graphs[0]) == ["gemm"] * 3


def test_a_gated_mlp_trains_with_no_pointwise_kernel(rewritten):
    def model(x, gate, up, down):
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    shapes = (2, 5, 16), (24, 16), (24, 16), (16, 24)
    tensors = [(torch.randn(shape) / 4).to(FP16).requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    compiled, gradient = rewritten(model), torch.randn(2, 5, 16).to(FP16)
    got = [result := compiled(*tensors), *torch.autograd.grad(result, tensors, gradient)]
    want = [result := model(*exact), *torch.autograd.grad(result, exact, gradient.double())]
    assert max((x - y).norm() / y.norm() for x, y in zip(got, want)) < 2 * torch.finfo(FP16).eps
    assert [calls(graph) for graph in compiled.graphs] == [["gemm"] * 3, ["gemm"] * 6]


def test_backward_gets_its_mask_from_a_second_output(rewritten):
    def model(x, w, bias):
        return F.linear(x, w, bias).relu()

    tensors, gradient = (
        (integers(8, 8, grad=True), integers(16, 8, grad=True), integers(16, grad=True)),
        integers(8, 16),
    )
    compiled = rewritten(model)
    assert_same(*(torch.autograd.grad(each(*tensors), tensors, gradient) for each in (compiled, model)))
    assert calls(compiled.graphs[0]) == ["gemm"]
    assert report().entries[0].fused == ["relu", "le"]


def test_dynamic_shapes_add_no_guards():
    def model(a, w, gate):
        return torch.mm(a.flatten(0, 1), w).view(*a.shape[:2], -1) * gate

    module = make_fx(model, tracing_mode="symbolic")(integers(2, 6, 8), integers(8, 16), integers(2, 1, 16))
    guards = next(iter(module.graph.nodes)).meta["val"].fake_mode.shape_env.guards
    before = len(guards)
    GemmPass()(module.graph)
    module.recompile()
    assert len(guards) == before
    tensors = integers(3, 45, 24), integers(24, 40), integers(3, 1, 40)
    assert_same(module(*tensors), model(*tensors))
    assert [(entry.gemm, entry.fused) for entry in report().entries] == [("mm bfloat16 ~12×~16×~8", ["mul"])]


def test_a_fault_in_the_pass_leaves_the_gemm_to_inductor(rewritten, monkeypatch):
    monkeypatch.setattr(fusion, "fuse", lambda *_: {}["missing"])
    a = integers(8, 8)
    assert_same((compiled := rewritten(lambda a: a @ a))(a), a @ a)
    assert calls(compiled.graphs[0]) == ["mm"]
    assert report().entries[0].reason == "tilec could not read it: KeyError: 'missing'"
