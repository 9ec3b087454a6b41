"""The cases that run on the GPU. tilec and Triton choose from the same configurations."""

from collections.abc import Iterator
from typing import Any

from benchmarks import ops_suite, workbench_suite
from benchmarks.harness.cases import Case, Described, Launch, Library, Tensors, bfloat16_case
from tilec import cdiv, next_power_of_2

MATMUL_SHAPES = [(2048,) * 3, (4096,) * 3, (8192,) * 3, (4096, 14336, 4096), (3000, 5000, 2504)]
MATMUL_CONFIGS = [  # BM, BN, BK, warps, stages
    (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 4),
    (128, 128, 64, 8, 4),
    (128, 128, 64, 4, 3),
]

ATTENTION_LENGTH, ATTENTION_BATCH, ATTENTION_WIDTH = 4096, 4, 2048
ATTENTION_CONFIGS = [
    (128, 128, 8, 2),
    (128, 128, 8, 3),
    (128, 64, 8, 3),
    (128, 64, 4, 3),
    (64, 128, 4, 2),
    (64, 64, 4, 3),
]  # BM, BN, ...

ROW_WARPS = {  # For each width, the warp counts to try.
    931: (1, 2, 4),
    1024: (1, 2, 4),
    4096: (4, 8, 16),
    16384: (8, 16, 32),
    32768: (8, 16, 32),
    65536: (8, 16, 32),
    131072: (8, 16, 32),
}
ROW_ELEMENTS = 2**27
EPSILON = 1e-6


def _label(tile: tuple[int, ...], warps: int, stages: int, options: dict[str, Any]) -> str:
    return " ".join(["x".join(map(str, tile)), f"w{warps}", f"s{stages}", *(f"{k}={v}" for k, v in options.items())])


def matmul_launch(compiler: str, shape: tuple[int, ...], config: tuple[int, ...], **options: Any) -> Launch:
    (M, N, K), (BM, BN, BK, warps, stages) = shape, config
    keywords = {"BM": BM, "BN": BN, "BK": BK, "num_warps": warps, "num_stages": stages, **options}
    arguments = ("a", "b", "out", M, N, K, K, 1, N, 1, N, 1)
    label = _label((BM, BN, BK), warps, stages, options)
    return Launch(compiler, "matmul", (cdiv(M, BM) * cdiv(N, BN),), arguments, keywords, label)


def _descriptor_launch(shape: tuple[int, ...], config: tuple[int, ...]) -> Launch:
    (M, N, K), (BM, BN, BK), plain = shape, config[:3], matmul_launch("triton", shape, config)
    matrices = Described("a", (M, K), (BM, BK)), Described("b", (K, N), (BK, BN)), Described("out", (M, N), (BM, BN))
    arguments = (*matrices, M, N, K)
    return Launch("triton", "matmul_with_descriptors", plain.grid, arguments, plain.keywords, plain.label, True)


def matmul() -> Iterator[Case]:
    import torch

    for shape in MATMUL_SHAPES:
        M, N, K = shape
        peers = {
            "tilec": [matmul_launch("tilec", shape, config) for config in MATMUL_CONFIGS],
            "tilec-no-tma": [
                matmul_launch("tilec", shape, config, tma=False, warp_specialize=False) for config in MATMUL_CONFIGS
            ],
            "triton": [matmul_launch("triton", shape, config) for config in MATMUL_CONFIGS],
            "triton-descriptors": [_descriptor_launch(shape, config) for config in MATMUL_CONFIGS],
            "cublas": [Library("torch.mm", lambda t: torch.mm(t["a"], t["b"], out=t["out"]))],
        }
        shapes = {"a": (M, K), "b": (K, N), "out": (M, N)}
        yield bfloat16_case(
            "matmul", f"{M}x{N}x{K}", "TFLOP/s", 2e-12 * M * N * K, shapes, lambda t: t["a"] @ t["b"], peers
        )


def attention_launch(compiler: str, head: int, causal: bool, config: tuple[int, ...], **options: Any) -> Launch:
    (BM, BN, warps, stages), length = config, ATTENTION_LENGTH
    keywords = {"D": head, "CAUSAL": causal, "EVEN": length % BN == 0, "BM": BM, "BN": BN}
    keywords |= {"num_warps": warps, "num_stages": stages, **options}
    grid = cdiv(length, BM), ATTENTION_BATCH * ATTENTION_WIDTH // head
    arguments = ("q", "k", "v", "out", length, head**-0.5)
    return Launch(compiler, "attention", grid, arguments, keywords, _label((BM, BN), warps, stages, options))


def _expert_launches(head: int, causal: bool) -> Iterator[Launch]:
    """Triton's best: by pointers, by descriptors, and by descriptors with its own producer warps."""
    shape = ATTENTION_BATCH * ATTENTION_WIDTH // head * ATTENTION_LENGTH, head
    choices = [(config, described, False) for config in ATTENTION_CONFIGS[1::2] for described in (False, True)]
    choices += [((128, 128, 8, 2), True, False), ((128, 64, 8, 3), True, False)]
    for config, described, roles in choices + [((128, 128, 4, 2), True, True)] * (not causal):
        plain = attention_launch("triton", head, causal, config, DESCRIBED=described, ROLES=roles)
        tiles = zip(plain.arguments, (config[0], config[1], config[1], config[0]))
        matrices = [Described(name, shape, (rows, head)) if described else name for name, rows in tiles]
        keywords = {name: value for name, value in plain.keywords.items() if name != "EVEN"}
        arguments = *matrices, *plain.arguments[4:]
        yield Launch("triton", "attention_for_triton", plain.grid, arguments, keywords, plain.label)


def attention() -> Iterator[Case]:
    for head in (64, 128):
        for causal in (False, True):
            yield _attention_case(head, causal)


def _attention_case(head: int, causal: bool) -> Case:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def cudnn(t: Tensors) -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(t["q"], t["k"], t["v"], is_causal=causal)

    def reference(t: Tensors) -> Any:
        bias = torch.full((length, length), -torch.inf if causal else 0.0, device=t["q"].device).triu(1)
        heads = zip(*(t[name].flatten(0, 1) for name in "qkv"))
        return torch.stack([torch.softmax(q @ k.T * head**-0.5 + bias, 1) @ v for q, k, v in heads])

    length = ATTENTION_LENGTH
    peers = {
        "tilec": [attention_launch("tilec", head, causal, config) for config in ATTENTION_CONFIGS],
        "triton": [attention_launch("triton", head, causal, config) for config in ATTENTION_CONFIGS],
        "triton-expert": list(_expert_launches(head, causal)),
        "cudnn": [Library("scaled_dot_product_attention", cudnn)],
    }
    shapes = dict.fromkeys(("q", "k", "v", "out"), (ATTENTION_BATCH, ATTENTION_WIDTH // head, length, head))
    work = 4e-12 * ATTENTION_BATCH * ATTENTION_WIDTH * length**2 / (2 if causal else 1)
    return bfloat16_case("attention", f"head {head}{' causal' * causal}", "TFLOP/s", work, shapes, reference, peers)


def row_launch(compiler: str, kernel: str, width: int, warps: int) -> Launch:
    arguments = ("x", "out", width) if kernel == "softmax" else ("x", "weight", "out", width, EPSILON)
    keywords = {"BLOCK": next_power_of_2(width), "num_warps": warps}
    return Launch(compiler, kernel, (ROW_ELEMENTS // width,), arguments, keywords, f"w{warps}")


def _row_cases(kernel: str, in_torch: Any) -> Iterator[Case]:
    for width, warps in ROW_WARPS.items():
        rows = ROW_ELEMENTS // width
        peers = {compiler: [row_launch(compiler, kernel, width, w) for w in warps] for compiler in ("tilec", "triton")}
        peers["torch"] = [Library(kernel, in_torch)]
        peers["copy"] = [Library("copy_", lambda t: t["out"].copy_(t["x"]), is_checked=False)]
        shapes = {"x": (rows, width), "weight": (width,), "out": (rows, width)}
        yield bfloat16_case(kernel, f"rows of {width}", "GB/s", 4e-9 * rows * width, shapes, in_torch, peers)


def softmax() -> Iterator[Case]:
    return _row_cases("softmax", lambda t: t["x"].softmax(1))


def rms_norm() -> Iterator[Case]:
    import torch

    return _row_cases("rms_norm", lambda t: torch.rms_norm(t["x"], t["weight"].shape, t["weight"], EPSILON))


def workbench() -> Iterator[Case]:
    return workbench_suite.cases([matmul_launch("tilec", (size,) * 3, (128, 256, 64, 8, 4)) for size in (4096, 8192)])


SUITES = {
    "matmul": matmul,
    "attention": attention,
    "softmax": softmax,
    "rms_norm": rms_norm,
    "ops": ops_suite.cases,
    "workbench": workbench,
}
