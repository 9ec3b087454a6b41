"""What only a GPU shows: timing, CUDA graphs, streams, and ATen's demands on strides."""

import pytest
import torch

from benchmarks.pytorch.check import PROBLEMS, UNTIMED, check
from tests.inductor.support import BF16, E4M3, assert_same, integers
from tilec.errors import OutOfResources
from tilec.inductor import gemm_operator, report

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_hopper(fresh_start, monkeypatch):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs PyTorch for CUDA, and a Hopper GPU")
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    torch.compiler.reset()


def exact(a, b):
    return (a.float() @ b.float()).to(BF16).relu()


def compiled_product():
    return torch.compile(lambda a, b: (a @ b).relu(), backend="tilec", options=UNTIMED, dynamic=True)


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_kind_of_gemm(name):
    assert "tilec runs" in check(name)


def test_a_new_size_compiles_while_a_graph_is_captured():
    product, graph = compiled_product(), torch.cuda.CUDAGraph()
    b = integers(2048, 520).cuda()
    product(integers(4096, 2048).cuda(), b)
    a = integers(3, 2048).cuda()
    with torch.cuda.graph(graph):
        result = product(a, b)
    a.copy_(integers(3, 2048))
    graph.replay()
    assert_same(result, exact(a, b))
    assert report().taken == report().total == 1


def test_streams_do_not_share_the_sums_of_a_split():
    product, streams = compiled_product(), [torch.cuda.Stream() for _ in range(2)]
    problems = [(integers(8, 8192).cuda(), integers(8192, 256).cuda()) for _ in range(16)]
    product(*problems[0])
    torch.cuda.synchronize()
    results = []
    for index, problem in enumerate(problems):
        with torch.cuda.stream(streams[index % 2]):
            results.append(product(*problem))
    torch.cuda.synchronize()
    assert_same(results, [exact(*problem) for problem in problems])


def scaled(a, b, of_rows, of_columns):
    a, b = (a.T + 1).contiguous().to(E4M3), (b - 1).T.contiguous().to(E4M3).T
    return torch._scaled_mm(a, b, (of_rows * 2)[:, None], (of_columns * 4)[None], out_dtype=BF16)


def block_scaled(a, b, of_rows, of_columns):
    of_a = (of_rows[:, None] * torch.ones(4, device=a.device)).T.contiguous().T
    of_b = (of_columns[:8] * 2).view(2, 4).T
    return torch._scaled_mm(a.T.contiguous().to(E4M3), b.T.contiguous().to(E4M3).T, of_a, of_b, out_dtype=BF16)


def grouped(a, b, of_rows, of_columns):
    ends = torch.arange(1, 3, device=a.device, dtype=torch.int32) * 64
    return torch._grouped_mm((a.T + 1).contiguous(), torch.stack([b, -b]), ends)


@pytest.mark.parametrize("model", [scaled, block_scaled, grouped])
def test_aten_can_take_over_with_the_strides_that_inductor_chose(model, monkeypatch):
    def refuse(tensors, text):
        raise OutOfResources("too many registers")

    monkeypatch.setattr(gemm_operator, "_plan", refuse)
    monkeypatch.setattr(gemm_operator, "_plans", {})
    tensors = [integers(512, 128), integers(512, 256), integers(128).float(), integers(256).float()]
    tensors = [tensor.cuda() for tensor in tensors]
    with pytest.warns(RuntimeWarning, match="to ATen"):
        assert_same(torch.compile(model, backend="tilec", options=UNTIMED)(*tensors), model(*tensors))
