import torch

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2


def integers(*shape, dtype=BF16, grad=False):
    """Small ones, whose products sum exactly in any order."""
    return torch.randint(-2, 3, shape).to(dtype).requires_grad_(grad)


def calls(graph):
    """The names of the operators that compute something."""
    names = [node.target.__name__.partition(".")[0] for node in graph.nodes if node.op == "call_function"]
    return [name for name in names if name not in ("getitem", "view", "reshape", "permute", "expand", "alias")]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_stride=True)
