"""What the examples of an edited pipeline and of an explicit schedule gain, or lose, against the compiler's own."""

from collections.abc import Iterator
from typing import Any

import tilec
import tilec.language as tl
from benchmarks.harness.cases import Case, ImportedLaunch, Launch, Tensors, bfloat16_case
from examples.hardware_tanh import hardware_tanh

HEADS, LENGTH, HEAD_SIZE, CAP = 32, 4096, 128, 50.0


@tilec.jit
def capped_attention(q, k, v, out, length, scale, cap, D: tl.constexpr, BLOCK: tl.constexpr):
    """Scores are capped by tanh, as Gemma 2's are, so they need no running maximum."""
    i, d = tl.arange(0, BLOCK)[:, None], tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    at = (tl.program_id(0) * BLOCK + i) * D + d
    queries, total, mixed = tl.load(q + at), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, length, BLOCK):
        scores = tl.dot(queries, tl.trans(tl.load(k + (start + i) * D + d)))
        weights = tl.exp2(tl.extra.libdevice.tanh(scores * (scale / cap)) * (cap * 1.44269504))
        total += tl.sum(weights, 1)
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(v + (start + i) * D + d), mixed)
    tl.store(out + at, mixed / total[:, None])


def _capped_attention_case() -> Case:
    import torch

    def launch(label: str, **options: Any) -> list[Launch]:
        arguments = ("q", "k", "v", "out", LENGTH, HEAD_SIZE**-0.5, CAP)
        keywords = {"D": HEAD_SIZE, "BLOCK": 128, "num_warps": 8, "num_stages": 2, **options}
        return [
            ImportedLaunch("tilec", f"{__name__}.capped_attention", (LENGTH // 128, HEADS), arguments, keywords, label)
        ]

    def reference(t: Tensors) -> Any:
        heads = zip(t["q"], t["k"], t["v"])
        return torch.stack([(CAP * (q @ k.T * HEAD_SIZE**-0.5 / CAP).tanh()).softmax(1) @ v for q, k, v in heads])

    peers = {
        "tilec": launch("libdevice's tanh"),
        "tilec-edited": launch("hardware-tanh", pipeline=(hardware_tanh, *tilec.default_pipeline())),
    }
    shapes = dict.fromkeys(("q", "k", "v", "out"), (HEADS, LENGTH, HEAD_SIZE))
    work = 4e-12 * HEADS * HEAD_SIZE * LENGTH**2
    return bfloat16_case("workbench", "attention with capped scores", "TFLOP/s", work, shapes, reference, peers)


def _matmul_case(automatic: Launch) -> Case:
    size, name = automatic.arguments[3], "examples.scheduled_matmul.scheduled_matmul"
    keywords = {"BM": 128, "BN": 256, "BK": 64, "SLOTS": 4, "num_warps": 8}
    scheduled = ImportedLaunch("tilec", name, automatic.grid, automatic.arguments[:6], keywords, "by hand", True)
    shapes, peers = dict.fromkeys(("a", "b", "out"), (size, size)), {"tilec": [automatic], "tilec-edited": [scheduled]}
    return bfloat16_case(
        "workbench", f"matmul of {size}", "TFLOP/s", 2e-12 * size**3, shapes, lambda t: t["a"] @ t["b"], peers
    )


def cases(automatic_matmuls: list[Launch]) -> Iterator[Case]:
    yield from map(_matmul_case, automatic_matmuls)
    yield _capped_attention_case()
