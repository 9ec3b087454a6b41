"""A user's kernels inside a compiled function."""

import numpy as np
import pytest
import torch

import tilec
import tilec.language as tl
from tests.inductor.support import assert_same


@tilec.jit
def double(tile):
    return tile * 2


@tilec.jit
def axpy(out, x, y, n, factor, then: tl.constexpr = None, BLOCK: tl.constexpr = 16, TYPE: tl.constexpr = tl.float32):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = (tl.load(x + at, at < n) * factor + tl.load(y + at, at < n)).to(TYPE)
    tl.store(out + at, value if then is None else then(value), at < n)


@tilec.autotune([tilec.Config({"BLOCK": 3}), tilec.Config({"BLOCK": 8}), tilec.Config({"BLOCK": 32})], key=["n"])
@tilec.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@tilec.jit
def increment(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK > 3)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else at < n
    tl.store(x + at, tl.load(x + at, mask) + 1, mask)


@tilec.jit
def copy_block(pair):
    pair[1].store([0, 0], pair[0].load([0, 0]))


def blocks(args):
    return (tilec.cdiv(args["n"], args["BLOCK"]),)


def with_constants(x, y):
    out = torch.empty_like(x)
    axpy[blocks](out, x, y, x.numel(), 0.3, then=double, TYPE=tl.float16, num_warps=2)
    return out


def tuned_in_place(x, y):
    increment[blocks](x, x.numel())
    return x + y


def into_a_view(x, y):
    out = torch.zeros_like(x)
    axpy[(1,)](out[4:], x, x, x.numel() - 4, 2.0, BLOCK=tilec.next_power_of_2(x.numel()))
    return out


def with_descriptors(x, y):
    copy_block[(1,)](tuple(tilec.TensorDescriptor.from_tensor(each[:32].view(4, 8), [4, 8]) for each in (x, y)))
    return y * 2


@pytest.fixture(autouse=True)
def empty_caches():
    torch.compiler.reset()


def assert_same_effects(compiled, function, size):
    tensors = torch.randn(size), torch.randn(size)
    copies = [tensor.clone() for tensor in tensors]
    assert_same([compiled(*tensors), *tensors], [function(*copies), *copies])


@pytest.mark.parametrize("function", [with_constants, tuned_in_place, into_a_view, with_descriptors])
def test_a_launch_breaks_no_graph(function):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_effects(compiled, function, 41)
    with torch.compiler.set_stance("default" if function is into_a_view else "fail_on_recompile"):
        assert_same_effects(compiled, function, 70)


def test_only_what_the_kernel_stores_to_counts_as_written():
    from torch._dynamo.testing import AotEagerAndRecordGraphs

    backend = AotEagerAndRecordGraphs()
    torch.compile(with_constants, backend=backend)(torch.randn(8), torch.randn(8))
    (launch,) = (node for node in backend.fw_graphs[0].graph.nodes if "read" in node.kwargs)
    assert [node.op for node in launch.kwargs["read"]] == ["placeholder"] * 2
    assert len(launch.kwargs["_all_bases"]) == 1


def test_another_kernel_is_compiled_for_anew():
    @tilec.jit
    def negate(x, n, BLOCK: tl.constexpr = 8):
        tl.store(x + tl.arange(0, BLOCK), -tl.load(x + tl.arange(0, BLOCK)))

    def launch(kernel, x):
        kernel[(1,)](x, 8)
        return x

    compiled = torch.compile(launch, backend="aot_eager", fullgraph=True)
    assert [compiled(kernel, torch.ones(8))[0].item() for kernel in (negate, increment)] == [-1, 2]


def test_what_cannot_be_traced_is_launched_outside_the_graph():
    pruned = tilec.autotune([tilec.Config({})], [], {"early_config_prune": lambda configs, *_, **__: configs})(axpy)

    def function(x, y):
        out = x + 1
        pruned[(1,)](out, out, y, 8, 2.0)
        return out + 1

    assert_same_effects(torch.compile(function, backend="aot_eager"), function, 8)


def with_numpy_scalars(x, y):
    axpy[(1,)](x, x, y, np.prod(x.shape) // 2, factor=np.float32(2))
    return x + 1


def through_run(x, y):
    axpy.run(x, x, y, 8, 2.0, grid=(1,), warmup=False)
    increment.run(y, 8, grid=blocks, warmup=False)
    return x + y


bound = axpy[(1,)]


def bound_beforehand(x, y):
    bound(x, x, y, 8, 2.0)
    return x + 1


hooked = tilec.autotune([tilec.Config({}, pre_hook=lambda args: args["y"].zero_())], [])(axpy)


def with_a_hook(x, y):
    out, doubled = torch.empty_like(x), y * 2
    hooked[(1,)](out, x, doubled, 8, 2.0)
    return out, doubled + 1


@pytest.mark.parametrize("function", [with_numpy_scalars, through_run, bound_beforehand, with_a_hook])
def test_a_launch_that_breaks_the_graph_is_an_ordinary_one(function):
    graphs = []
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same_effects(compiled, function, 8)
    assert len(graphs) <= 3 and not any("launch_operator" in graph.code for graph in graphs)


def test_a_ready_kernel_breaks_no_graph():
    def function(x, y):
        return tilec.ops.matmul(x.view(4, 4) + 1, y.view(4, 4)) * 2

    graphs = []
    assert_same_effects(torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph), function, 16)
    assert len(graphs) == 1


def test_a_mistake_in_a_kernel_is_reported_at_its_line():
    with pytest.raises(Exception, match="(?s)test_own_kernels.py:.*arange"):
        torch.compile(lambda x: axpy[(1,)](x, x, x, 8, 2.0, BLOCK="wide"), backend="aot_eager")(torch.ones(8))
