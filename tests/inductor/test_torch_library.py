"""`triton_op`, `wrap_triton`, `torch.export` and `fullgraph=True`, with nothing imported but tilec."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.library import triton_op, wrap_triton

import tilec
import tilec.language as tl


@tilec.autotune([tilec.Config({"BLOCK": 8}), tilec.Config({"BLOCK": 16})], key=["n"])
@tilec.heuristics({"FACTOR": lambda named: 3})
@tilec.jit
def triple(n, out, x, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * FACTOR, i < n)


def launch(x: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(x), x.numel()
    wrap_triton(triple)[lambda named: (tilec.cdiv(n, named["BLOCK"]),)](n, out, x)
    return out


def launch_plainly(x):
    out = torch.empty_like(x)
    triple.fn.fn[((x.numel() + 7) // 8,)](x.numel(), out, x, 3, 8)
    return out


tripled = triton_op("tilec_tests::triple", launch, mutates_args=())
tripled.register_autograd(lambda context, gradient: tripled(gradient.contiguous()))


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x + 1) - 1


def test_opcheck():
    torch.library.opcheck(tripled, (torch.randn(20, requires_grad=True),))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_operator_compiles_whole_with_its_gradient(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(Model(tripled), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for size in (20, 37):
        x = torch.randn(size, requires_grad=True)
        (y := compiled(x)).sum().backward()
        torch.testing.assert_close((y, x.grad), (x * 3 + 2, torch.full_like(x, 3)))


@pytest.mark.parametrize("function", [tripled, launch, launch_plainly])
@pytest.mark.parametrize("strict", [False, True])
def test_export(function, strict):
    sizes = {"x": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(Model(function), (torch.randn(20),), dynamic_shapes=sizes, strict=strict)
    x = torch.randn(37)
    for each in (program, program.run_decompositions()):
        torch.testing.assert_close(each.module()(x), x * 3 + 2)


def test_a_graph_of_another_process_is_refused():
    with pytest.raises(tilec.LaunchError, match="exported by another process"):
        torch.ops.tilec.launch(2**60, [torch.zeros(1)], [], [])


def test_wrap_triton_still_refuses_other_things():
    with pytest.raises((RuntimeError, ImportError)):
        wrap_triton(print)


def test_a_kernel_that_is_defined_before_torch_is_imported():
    script = """
import tilec, tilec.language as tl
@tilec.jit
def add_one(x):
    tl.store(x, tl.load(x) + 1)

import torch
def step(x):
    torch.library.wrap_triton(add_one)[(1,)](x)
    return x * 2
print(step(torch.ones(1)).item(), torch.compile(step, backend="aot_eager", fullgraph=True)(torch.ones(1)).item())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(tilec.__file__).parents[1], capture_output=True, text=True
    )
    assert done.stdout == "4.0 4.0\n", done.stderr
