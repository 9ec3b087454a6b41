"""`tilec.ops` against the libraries. The peer "tilec" is what a user gets; "tilec-tuning" tries other configs."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import tilec.language as tl
from benchmarks.harness.cases import Case, ImportedLaunch, Launch, Library, Tensors, bfloat16_case
from tilec import ops
from tilec.ops import _attention, _matmul, _rows, launch, operands
from tilec.ops.kernels.attention import AttentionConfig
from tilec.ops.kernels.gemm import GemmConfig
from tilec.runtime.machine import typical_machine
from tilec.tuning.cost import Tiling

ALONE, UNSHARED = {"persistent": False}, {"multicast": False}
MATMUL_ALTERNATIVES = {
    (1024, 1024, 1024): [
        GemmConfig(Tiling(64, 128, 64, 4, 8), UNSHARED),
        GemmConfig(Tiling(64, 128, 64, 4, 8), ALONE),
        GemmConfig(Tiling(64, 128, 64, 4, 6), {**ALONE, "warp_specialize": False}),
        GemmConfig(Tiling(64, 128, 64, 4, 4), {**ALONE, "tma": False}),
        GemmConfig(Tiling(64, 128, 128, 4, 4)),
        GemmConfig(Tiling(64, 128, 128, 4, 4), ALONE),
        GemmConfig(Tiling(128, 64, 64, 8, 8)),
        GemmConfig(Tiling(128, 64, 64, 8, 8), ALONE),
        GemmConfig(Tiling(64, 64, 64, 4, 5), ALONE),
    ],
    (16, 8192, 8192): [
        GemmConfig(Tiling(64, 64, 128, 4, 6), ALONE),
        GemmConfig(Tiling(64, 64, 64, 4, 12), ALONE),
        GemmConfig(Tiling(64, 64, 256, 4, 3), ALONE),
        GemmConfig(Tiling(64, 32, 128, 4, 4), ALONE),
        GemmConfig(Tiling(16, 64, 128, 4, 8)),
        GemmConfig(Tiling(16, 64, 256, 4, 5)),
        GemmConfig(Tiling(64, 128, 64, 4, 8, splits=2), ALONE),
    ],
    (128, 8192, 8192): [
        GemmConfig(Tiling(64, 128, 64, 4, 8)),
        GemmConfig(Tiling(64, 128, 128, 4, 4), ALONE),
        GemmConfig(Tiling(128, 64, 64, 8, 8)),
        GemmConfig(Tiling(128, 64, 128, 8, 4)),
        GemmConfig(Tiling(128, 64, 128, 8, 4), ALONE),
        GemmConfig(Tiling(128, 64, 128, 4, 4)),
        GemmConfig(Tiling(128, 128, 64, 8, 6, splits=2)),
        GemmConfig(Tiling(128, 256, 64, 8, 4, splits=4)),
    ],
}
ATTENTION_ALTERNATIVES = [
    AttentionConfig(128, 128, 8, 2),
    AttentionConfig(128, 64, 8, 4),
    AttentionConfig(64, 64, 4, 3),
]
QUERY_SHAPE, KEY_SHAPE = (4, 32, 4096, 96), (4, 8, 4096, 96)
NORM_WIDTHS, NORM_ELEMENTS = (128, 1024, 4096, 32768), 2**27


def _ahead(planned: launch.Launch, *leading: Any) -> Launch:
    name = f"{planned.kernel.__module__}.{planned.kernel.__name__}"
    return ImportedLaunch("tilec", name, planned.grid, (*leading, *planned.trailing), planned.pinned_keywords, name)


def _operand(name: str, shape: tuple[int, ...]) -> operands.Operand:
    return operands.dense(name, operands.Operand(name, "torch", 0, tl.bfloat16, (), ()), tl.bfloat16, shape)


def _label(config: GemmConfig | AttentionConfig) -> str:
    fields = config.tiling._asdict() if isinstance(config, GemmConfig) else dataclasses.asdict(config)
    tile = "x".join(str(value) for name, value in fields.items() if name.startswith("block"))
    extras = {"splits": fields["splits"]} if fields.get("splits", 1) > 1 else {}
    settings = (f"{name}={value}" for name, value in {**extras, **config.options}.items())
    return " ".join([tile, f"w{fields['warps']}", f"s{fields['stages']}", *settings])


def _matmul_case(M: int, N: int, K: int, k_major: bool) -> Case:
    import torch

    def matrices(t: Tensors) -> tuple[Any, Any]:
        return t["a"], t["b"].T if k_major else t["b"]

    def candidate(config: GemmConfig | None) -> Library:
        b = _operand("b", (K, N))._replace(strides=(1, K) if k_major else (N, 1))
        plan = _matmul.make_plan(_operand("a", (M, K)), b, None, None, None, typical_machine(), config)
        launches = [_ahead(plan.multiply, "a", "b", tl.float32 if plan.split else "out", None, None)]
        launches += [_ahead(plan.split[1], tl.float32, "out", None, None)] if plan.split else []
        call = functools.partial(_matmul.matmul_with, config)
        return Library(_label(plan.config), lambda t: call(*matrices(t), out=t["out"]), launches=tuple(launches))

    peers = {
        "tilec": [candidate(None)],
        "tilec-tuning": [candidate(config) for config in MATMUL_ALTERNATIVES[M, N, K]],
        "cublas": [Library("torch.mm", lambda t: torch.mm(*matrices(t), out=t["out"]))],
    }
    shapes = {"a": (M, K), "b": (N, K) if k_major else (K, N), "out": (M, N)}
    name = f"{M}x{N}x{K}, B {'K' if k_major else 'N'}-major"
    return bfloat16_case(
        "ops.matmul", name, "TFLOP/s", 2e-12 * M * N * K, shapes, lambda t: torch.mm(*matrices(t)), peers
    )


def _layer_norm_case(width: int) -> Case:
    import torch

    def in_torch(t: Tensors) -> Any:
        return torch.layer_norm(t["x"], (width,), t["weight"], t["bias"])

    shapes = {"x": (NORM_ELEMENTS // width, width), "weight": (width,), "bias": (width,)}
    plan = _rows.plan_norm(*(_operand(*item) for item in shapes.items()), True, typical_machine())
    launches = (_ahead(plan.launch, "x", "out", "weight", "bias", 1e-5),)
    label = "{ROWS}x{BLOCK} w{num_warps}".format(**plan.launch.keywords)
    peers = {
        "tilec": [Library(label, lambda t: ops.layer_norm(t["x"], t["weight"], t["bias"]), launches=launches)],
        "torch": [Library("layer_norm", in_torch)],
        "copy": [Library("copy_", lambda t: t["out"].copy_(t["x"]), is_checked=False)],
    }
    shapes["out"] = shapes["x"]
    return bfloat16_case("ops.layer_norm", f"rows of {width}", "GB/s", 4e-9 * NORM_ELEMENTS, shapes, in_torch, peers)


def _attention_case(causal: bool) -> Case:
    import torch

    batch, heads, length, head_size = QUERY_SHAPE
    shapes = {"q": QUERY_SHAPE, "k": KEY_SHAPE, "v": KEY_SHAPE, "out": QUERY_SHAPE}

    def in_torch(t: Tensors) -> Any:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(t["q"], t["k"], t["v"], is_causal=causal, enable_gqa=True)

    def reference(t: Tensors) -> Any:
        bias = torch.full((length, length), -torch.inf if causal else 0.0, device=t["q"].device).triu(1)
        each_head = zip(*(t[name].repeat_interleave(heads // shapes[name][1], 1).flatten(0, 1) for name in "qkv"))
        return torch.stack([torch.softmax(q @ k.T * head_size**-0.5 + bias, 1) @ v for q, k, v in each_head])

    def candidate(config: AttentionConfig | None) -> Library:
        arrays, mask = (_operand(*item) for item in shapes.items()), _attention.Mask.of(causal, None)
        plan = _attention.make_plan(*arrays, None, None, mask, typical_machine(), config)
        launches = tuple(_ahead(planned, *shapes, None, None, None, 1.0, 1, None) for planned in plan.launches)
        call = functools.partial(_attention.attention_with, config, causal=causal)
        return Library(_label(plan.config), lambda t: call(t["q"], t["k"], t["v"], out=t["out"]), launches=launches)

    peers = {
        "tilec": [candidate(None)],
        "tilec-tuning": [candidate(config) for config in ATTENTION_ALTERNATIVES],
        "torch": [Library("scaled_dot_product_attention", in_torch)],
    }
    name = f"head {head_size}, {heads} heads on {KEY_SHAPE[1]}{', causal' * causal}"
    work = 4e-12 * batch * heads * head_size * length**2 / (2 if causal else 1)
    return bfloat16_case("ops.attention", name, "TFLOP/s", work, shapes, reference, peers)


def cases() -> Iterator[Case]:
    yield from (_matmul_case(*shape, k_major) for shape in MATMUL_ALTERNATIVES for k_major in (True, False))
    yield from map(_layer_norm_case, NORM_WIDTHS)
    yield from map(_attention_case, (False, True))
