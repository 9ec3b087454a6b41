"""Programs that call other packages through their public functions. `python programs.py NAME` runs one."""

import sys

import torch

TOKENS, HIDDEN = 8192, 4096


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def train(result):
    first = result[0] if isinstance(result, tuple) else result
    first.backward(torch.randn_like(first))


def liger_layers():
    from liger_kernel.transformers import functional as liger

    train(liger.liger_rms_norm(random(TOKENS, HIDDEN), random(HIDDEN), 1e-6))
    train(liger.liger_layer_norm(random(TOKENS, HIDDEN), random(HIDDEN), random(HIDDEN), 1e-6))
    train(liger.liger_swiglu(random(TOKENS, 11008), random(TOKENS, 11008)))
    train(liger.liger_geglu(random(TOKENS, 11008), random(TOKENS, 11008)))


def liger_losses():
    from liger_kernel.transformers import functional as liger

    train(liger.liger_cross_entropy(random(4096, 32000), torch.randint(32000, (4096,), device="cuda")))
    train(liger.liger_jsd(*(random(2048, 32000, dtype=torch.float32).log_softmax(-1) for _ in range(2))))


def _heads(count):
    return [random(4, 4096, 16, 128) for _ in range(count)]


def fla_gla():
    from fla.ops.gla import chunk_gla

    *inputs, gate = _heads(4)
    train(chunk_gla(*inputs, torch.nn.functional.logsigmoid(gate.float()) / 16))


def fla_retention():
    from fla.ops.retention import chunk_retention

    train(chunk_retention(*_heads(3)))


def inductor_decoder():
    layer = torch.nn.TransformerDecoderLayer(1024, 16, batch_first=True, device="cuda", dtype=torch.bfloat16)
    train(torch.compile(layer)(random(16, 1024, 1024), random(16, 256, 1024)))


def inductor_flex_window():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda batch, head, i, j: (i >= j) & (i - j < 1024), None, None, 4096, 4096)
    train(torch.compile(flex_attention)(*(each.transpose(1, 2) for each in _heads(3)), block_mask=mask))


PROGRAMS = {
    program.__name__: (program, package)
    for package, programs in {
        "liger_kernel": (liger_layers, liger_losses),
        "fla": (fla_gla, fla_retention),
        "torch": (inductor_decoder, inductor_flex_window),
    }.items()
    for program in programs
}

if __name__ == "__main__":
    torch.manual_seed(0)
    PROGRAMS[sys.argv[1]][0]()
