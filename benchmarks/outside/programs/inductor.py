"""What `torch.compile` writes for Triton: fused pointwise code, reductions and FlexAttention."""

import torch

from benchmarks.outside.programs.tensors import backward, integers, normal, trained

LENGTH = 4096


def llama():
    """One layer of TinyLlama's width, with its embedding and its loss."""
    from transformers import LlamaConfig, LlamaForCausalLM

    widths = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = LlamaConfig(**widths, vocab_size=32000, num_hidden_layers=1, use_cache=False)
    model = LlamaForCausalLM(config).to("cuda", torch.bfloat16)
    loss = torch.compile(lambda tokens: model(input_ids=tokens, labels=tokens).loss)
    backward(loss(integers(config.vocab_size, 4, 2048)))


def encoder():
    """A layer of BERT-large's size, with dropout."""
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, activation="gelu", batch_first=True)
    backward(torch.compile(layer.to("cuda", torch.bfloat16))(trained(32, 512, 1024)))


def _train_flex(head, is_seen, change_score=None):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(is_seen, None, None, LENGTH, LENGTH, device="cuda")
    backward(torch.compile(flex_attention)(*(trained(2, 16, LENGTH, head) for _ in "qkv"), change_score, mask))


def flex_causal():
    _train_flex(128, lambda batch, head, query, key: key <= query)


def flex_documents_with_alibi():
    documents = torch.arange(LENGTH, device="cuda") // 900
    _train_flex(
        64,
        lambda batch, head, query, key: (key <= query) & (documents[key] == documents[query]),
        lambda score, batch, head, query, key: score - (query - key) * torch.exp2(-(head + 1) / 2),
    )


def flex_decoding():
    from torch.nn.attention.flex_attention import flex_attention

    keys, values = (normal(32, 8, LENGTH, 128) for _ in "kv")
    torch.compile(flex_attention)(normal(32, 32, 1, 128), keys, values, enable_gqa=True)


PROGRAMS = [encoder, flex_causal, flex_documents_with_alibi, flex_decoding]
