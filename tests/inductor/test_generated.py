"""Inductor's own kernels, compiled by tilec. With no GPU, Inductor writes them for the CPU, and they are emulated."""

import pytest
import torch
import torch.nn.functional as F

import tilec.inductor
from tilec import torch_private
from tilec.inductor import generated
from tilec.runtime import driver

pytest.importorskip("triton")
DEVICE = "cuda" if driver.has_gpu() else "cpu"


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    if DEVICE == "cuda":
        monkeypatch.delenv("TILEC_BACKEND")
    else:
        monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "0")
        monkeypatch.setattr("torch._inductor.scheduler.has_triton", lambda: True)
        monkeypatch.setattr("torch._inductor.runtime.triton_helpers.set_driver_to_cpu", lambda: None)
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1, cpu_backend="triton"):
        yield


def compiled(function, kernels="auto", **settings):
    options = {"tilec.kernels": kernels, "triton.autotune_pointwise": False, **settings.pop("options", {})}
    return torch.compile(function, backend="tilec", options=options, **settings)


def runners():
    return {kernel.runner for kernel in tilec.inductor.report().kernels}


FUNCTIONS = {
    "pointwise": lambda x, i: F.gelu(x.T).to(torch.bfloat16) + (x.T > 0) + i[0],
    "softmax": lambda x, i: x.softmax(1) + x.log_softmax(0),
    "norm": lambda x, i: F.layer_norm(x, x.shape[1:]) + x.var(),
    "indices": lambda x, i: (x.argmax(1), x[i].sum(0), x.index_add(0, i, x[: len(i)])),
    "scan": lambda x, i: (x.cumsum(1), x.cummax(1)),
    "sort": lambda x, i: x.sort(dim=1, stable=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_are_eagers(name):
    inputs = torch.randn(12, 40, device=DEVICE), torch.tensor([3, 0, 3, 11], device=DEVICE)
    tolerance = {"atol": 0.04, "rtol": 0.02} if name == "pointwise" else {}  # Eager rounds to bf16 after each step.
    torch.testing.assert_close(compiled(FUNCTIONS[name])(*inputs), FUNCTIONS[name](*inputs), **tolerance)
    assert runners() == {"tilec"}


def test_training_with_dynamic_shapes_compiles_each_kernel_once(monkeypatch):
    def step(x):
        return F.cross_entropy(F.silu(x) * 2, torch.zeros(len(x), dtype=torch.long, device=DEVICE))

    function, launches = compiled(step, dynamic=True), []
    run = generated._run
    monkeypatch.setattr(generated, "_run", lambda kernel, *rest: (launches.append(kernel), run(kernel, *rest)))
    for rows, columns in ((5, 33), (6, 34), (16, 32)):
        x = torch.randn(rows, columns, device=DEVICE, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(each(x), x) for each in (function, step)))
    assert runners() == {"tilec"} and {len(kernel.variants) for kernel in launches} == {1}


def test_random_numbers():
    kept = compiled(lambda x: F.dropout(x, 0.25))(torch.ones(4000, device=DEVICE))
    assert 0.2 < (kept == 0).float().mean() < 0.3 and runners() == {"tilec"}


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends a CUDA context")
def test_a_device_assertion():
    with pytest.raises(tilec.KernelFault, match="index out of bounds"):
        compiled(lambda x, i: x[i] + 1)(torch.ones(4), torch.tensor([1, 9]))


def test_plain_inductor_beside_it_is_left_alone():
    assert generated._mark() == {}


@pytest.mark.parametrize("when", ["compiled", "launched"])
def test_a_refused_kernel_stays_with_triton(monkeypatch, when):
    def refuse(*arguments, **keywords):
        raise tilec.OutOfResources("no room")

    ran = []
    if DEVICE == "cpu":  # Triton compiles for no CPU.
        stand_in = type("Result", (), {"kernel": type("Kernel", (), {"hash": "00"})})()
        stand_in.make_launcher = lambda: lambda *arguments, stream: ran.append(arguments[1].copy_(arguments[0] * 2))
        monkeypatch.setattr(torch_private.GeneratedKernel, "compile_with_triton", lambda self: stand_in)
    monkeypatch.setattr(*((generated.Compiled, "_compile") if when == "compiled" else (generated, "_run")), refuse)
    x = torch.randn(9, device=DEVICE)
    torch.testing.assert_close(compiled(lambda x: x * 2)(x), x * 2)
    assert "0 of 1 generated kernels\n    triton_poi_fused_mul_0: triton; no room" in str(tilec.inductor.report())


def test_a_worker_compiles_and_the_cache_hands_it_over(monkeypatch, cache_dir):
    from torch._inductor.async_compile import AsyncCompile, shutdown_compile_workers

    torch._inductor.config.compile_threads = 2
    monkeypatch.setattr("torch._inductor.async_compile.has_triton_package", lambda: True)
    x = torch.randn(8, 32, device=DEVICE)
    try:
        AsyncCompile.wait_pool_ready()
        for _ in range(2):
            torch.compiler.reset()
            torch._inductor.codecache.PyCodeCache.cache_clear()
            torch.testing.assert_close(compiled(lambda x: x.sin().sum(1))(x), x.sin().sum(1))
    finally:
        shutdown_compile_workers()
    kernel, *_ = tilec.inductor.reporting._kernels.values()
    assert hasattr(kernel.tuner, "_reload_kernel") and runners() == {"tilec"}


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "fastest"])
def test_cuda_graphs(kernels):
    function = compiled(FUNCTIONS["norm"], kernels, options={"triton.cudagraphs": True})
    for _ in range(4):
        x = torch.randn(64, 512, device=DEVICE)
        torch.testing.assert_close(function(x, None), FUNCTIONS["norm"](x, None))
    assert "tilec" in runners() or kernels == "fastest"


@pytest.mark.gpu
def test_timing_the_configs_leaves_an_updated_argument_as_it_was():
    x = torch.randn(1 << 20, device=DEVICE)
    expected = x + 1
    compiled(lambda x: x.add_(1), options={"triton.autotune_pointwise": True})(x)
    assert torch.equal(x, expected) and runners() == {"tilec"}


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"BLOCK_M": 64}])
def test_flex_attention(options):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 512, 512)
    inputs = [torch.randn(2, 4, 512, 64, device=DEVICE, dtype=torch.float16, requires_grad=True) for _ in "qkv"]
    results = (
        compiled(flex_attention)(*inputs, block_mask=mask, kernel_options=options),
        F.scaled_dot_product_attention(*inputs, is_causal=True),
    )
    torch.testing.assert_close(
        *((out, torch.autograd.grad(out.sum(), inputs)) for out in results), atol=0.02, rtol=0.02
    )
    assert runners() <= {"tilec"}
    assert {each.runner for each in tilec.inductor.report().attention} == {"inductor" if options else "tilec"}


def test_an_untested_torch_gets_plain_inductor(monkeypatch):
    monkeypatch.setattr(torch_private, "FIRST_UNTESTED", (2, 0))
    monkeypatch.setattr(torch_private, "inductor", lambda mode, options: lambda graph, inputs: graph)
    with pytest.warns(UserWarning, match="not tested with PyTorch"):
        assert compiled(lambda x: x + 1)(torch.ones(1)) == 2


def test_a_wrong_mode():
    with pytest.raises(Exception, match="must be False or one of 'auto'"):
        compiled(lambda x: x + 1, "all")(torch.ones(1))
