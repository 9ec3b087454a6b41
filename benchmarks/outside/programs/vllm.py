"""vLLM's Triton kernels, in prefill and in decoding. The shapes are Llama 3 8B's, unless another model is named."""

import torch
import triton
from torch.nn import functional

from benchmarks.outside.programs.tensors import integers, normal, starts_of
from benchmarks.outside.programs.vllm_source import load

HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, HEAD = 4096, 14336, 32, 8, 128
PREFILL_TOKENS, PAGE, GROUP = 4096, 16, 128
CONTEXTS = list(range(1000, 3048, 32))
"""Of 64 requests that decode."""
FP8 = torch.float8_e4m3fn


def _int32(values):
    return torch.as_tensor(values).to("cuda", torch.int32)


def _scales(*shape, dtype=torch.float32):
    return (torch.rand(shape, device="cuda") / 100 + 0.01).to(dtype)


def _zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, device="cuda", dtype=dtype)


def _page_table(contexts):
    """Scattered pages. A row has some to spare, as kernels read it in whole tiles."""
    width = triton.cdiv(max(contexts), 256) * 256 // PAGE
    return _int32(torch.randperm(len(contexts) * width).view(-1, width))


def _attend(queries, contexts, heads=HEADS, head=HEAD, cache=torch.bfloat16, window=(-1, -1), **extras):
    table, q, scale = _page_table(contexts), normal(sum(queries), heads, head), _zeros(1) + 1
    k, v = normal(table.numel(), 2, PAGE, KV_HEADS, head, dtype=cache).unbind(1)
    lengths = starts_of(queries), max(queries), _int32(contexts), max(contexts)
    settings = {"softmax_scale": head**-0.5, "causal": True, "window_size": window, "softcap": 0}
    scales = {"q_descale": None, "k_descale": scale, "v_descale": scale, "kv_quant_mode": int(cache == FP8)}
    attend = load("v1.attention.ops.triton_unified_attention").unified_attention
    attend(q, k, v, torch.zeros_like(q), *lengths, block_table=table, **settings, **scales, **extras)


def unified_attention():
    prompts, requests, segments = [2048, 1400, 648], 8, 16
    _attend(prompts, prompts)
    _attend([1] * 64, CONTEXTS)
    _attend([1] * 64, CONTEXTS, cache=FP8)
    _attend([1] * 62 + [600, 1024], CONTEXTS)
    _attend([4096] * 2, [4096] * 2, heads=64, head=64, window=(127, 0), sinks=normal(64))  # gpt-oss
    _attend(
        [1] * requests,
        [4 * context for context in CONTEXTS[::requests]],
        seq_threshold_3D=requests,
        num_par_softmax_segments=segments,
        softmax_segm_output=_zeros(requests, HEADS, segments, HEAD),
        softmax_segm_max=_zeros(requests, HEADS, segments),
        softmax_segm_expsum=_zeros(requests, HEADS, segments),
    )


def prefix_prefill():
    queries, contexts = [512, 900, 124, 512], [2560, 1924, 1660, 1280]
    table, scale = _page_table(contexts), _zeros(1) + 1
    q, k, v = (normal(sum(queries), heads, HEAD) for heads in (HEADS, KV_HEADS, KV_HEADS))
    caches = normal(table.numel(), KV_HEADS, HEAD // 8, PAGE, 8), normal(table.numel(), KV_HEADS, HEAD, PAGE)
    lengths = starts_of(queries), _int32(contexts), max(contexts), max(queries)
    attend = load("v1.attention.ops.prefix_prefill").context_attention_fwd
    attend(q, k, v, torch.zeros_like(q), "auto", *caches, table, *lengths, scale, scale)


def _decode(heads, keys, values, is_mla=False):
    requests, splits, key, value = len(CONTEXTS), 8, keys.shape[-1], values.shape[-1]
    outputs = _zeros(requests, heads, value, dtype=keys.dtype), _zeros(requests, heads)
    pages, partial = (_page_table(CONTEXTS), _int32(CONTEXTS)), _zeros(requests, heads, splits, value + 1)
    attend = load("v1.attention.ops.triton_decode_attention").decode_attention_fwd
    attend(
        normal(requests, heads, key), keys, values, *outputs, *pages, partial, splits, key**-0.5, PAGE, is_mla=is_mla
    )


def split_decoding():
    pages = _page_table(CONTEXTS).numel()
    keys, values = (normal(pages, PAGE, KV_HEADS, HEAD) for _ in "kv")
    _decode(HEADS, keys, values)
    _decode(KV_HEADS, keys, values)  # Llama 2 7B, on one of four GPUs
    latents = normal(pages, PAGE, 1, 576)
    _decode(16, latents, latents[..., :512], is_mla=True)  # DeepSeek-V3, on one of eight GPUs


def _routes(choices, experts, block):
    """As vLLM's compiled `moe_align_block_size`: the choices by expert, each block's expert, and the length in use."""
    choices, padding = choices.flatten(), choices.numel()
    groups = [(choices == expert).nonzero().flatten() for expert in range(experts)]
    groups = [functional.pad(group, (0, -len(group) % block), value=padding) for group in groups]
    owners = torch.arange(experts).repeat_interleave(torch.tensor([len(group) // block for group in groups]))
    used, spare = len(owners) * block, triton.cdiv(padding + experts * (block - 1), block) - len(owners)
    order = functional.pad(torch.cat(groups), (0, spare * block), value=padding)
    return _int32(order), _int32(functional.pad(owners, (0, spare), value=-1)), _int32([used])


def _expert_operands(kind, rows, experts, n, k):
    """The activations, the weights, and the scales of each."""
    if kind == "fp8_w8a8":
        scales = _scales(rows, k // GROUP), _scales(experts, n // GROUP, k // GROUP)
        return normal(rows, k, dtype=FP8), normal(experts, n, k, dtype=FP8), scales
    if kind == "int4_w4a16":
        scales = None, _scales(experts, n, k // GROUP, dtype=torch.bfloat16)
        return normal(rows, k), integers(256, experts, n, k // 2, dtype=torch.uint8), scales
    return normal(rows, k), normal(experts, n, k), (None, None)


def _mix_experts(kind, block_shape):
    """The two products of a layer of Qwen3-30B-A3B, at vLLM's default configs."""
    moe, experts, top, hidden, inner = load("model_executor.layers.fused_moe.fused_moe"), 128, 8, 2048, 768
    kinds = {f"use_{name}": name == kind for name in ("fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16")}
    for tokens in 16, PREFILL_TOKENS:
        config = moe.get_default_config(tokens, experts, inner, hidden, top, kind, block_shape)
        shares, choices = torch.rand(tokens, experts).topk(top)
        routing = shares.to("cuda"), *_routes(choices, experts, config["BLOCK_SIZE_M"])
        settings = {"config": config, "compute_type": moe.tl.bfloat16, "per_channel_quant": False, **kinds}
        for n, k, uses in (2 * inner, hidden, top), (hidden, inner, 1):
            a, b, scales = _expert_operands(kind, tokens * top // uses, experts, n, k)
            out = _zeros(tokens, top, n, dtype=torch.bfloat16)
            moe.dispatch_fused_moe_kernel(
                a, b, out, *scales, None, *routing, uses == 1, uses, block_shape=block_shape, **settings
            )


def experts():
    _mix_experts(None, None)
    _mix_experts("fp8_w8a8", [GROUP, GROUP])
    _mix_experts("int4_w4a16", [0, GROUP])


def block_fp8():
    """DeepSeek-V3's projections."""
    fp8 = load("model_executor.layers.quantization.utils.fp8_utils")
    for tokens, n, k in (64, 7168, 16384), (PREFILL_TOKENS, 4608, 7168):
        fp8.per_token_group_quant_fp8(x := normal(tokens, k), GROUP, column_major_scales=True)
        a, scales = fp8.per_token_group_quant_fp8(x, GROUP)
        weights, of_weights = normal(n, k, dtype=FP8), _scales(n // GROUP, k // GROUP)
        fp8.w8a8_triton_block_scaled_mm(a, weights, scales, of_weights, [GROUP, GROUP], torch.bfloat16)
    fp8.silu_mul_per_token_group_quant_fp8_colmajor(normal(PREFILL_TOKENS, 4608))


def quantized_linear():
    multiply = load("model_executor.layers.quantization.compressed_tensors.triton_scaled_mm").triton_scaled_mm
    m, n = PREFILL_TOKENS, (HEADS + 2 * KV_HEADS) * HEAD
    for dtype in torch.int8, FP8:
        a, b = ((16 * normal(rows, HIDDEN)).to(dtype) for rows in (m, n))
        multiply(a, b.T, _scales(m, 1), _scales(n, 1), torch.bfloat16)
    awq, groups = load("model_executor.layers.quantization.awq_triton"), HIDDEN // GROUP
    weights, zeros = (
        integers(256, k, INTERMEDIATE // 2, dtype=torch.uint8).view(torch.int32) for k in (HIDDEN, groups)
    )
    scales = _scales(groups, INTERMEDIATE, dtype=torch.float16)
    awq.awq_gemm_triton(normal(32, HIDDEN, dtype=torch.float16), weights, scales, zeros, split_k_iters=8)
    awq.awq_dequantize_triton(weights, scales, zeros)


def batch_invariant():
    invariant, x = load("model_executor.layers.batch_invariant"), normal(PREFILL_TOKENS, HIDDEN)
    invariant.matmul_persistent(x, normal(INTERMEDIATE, HIDDEN).T)
    invariant.bmm_batch_invariant(normal(16, PREFILL_TOKENS, HEAD), normal(16, HEAD, 512))
    invariant.rms_norm(x, normal(HIDDEN))
    invariant.mean_dim(x.float(), -1)
    invariant.log_softmax(normal(256, 128256, dtype=torch.float32))


def lora():
    """The output projection, and those of the queries, keys and values together."""
    tokens, adapters, rank = 8192, 8, 32
    batch = load("lora.ops.triton_ops.lora_kernel_metadata").LoRAKernelMeta.make(adapters, tokens, "cuda")
    batch.prepare_tensors(_int32(torch.arange(tokens) // 512 % adapters))
    routing = batch.meta_args(tokens, specialize_active_lora=False)
    for widths in [HIDDEN], [HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD]:
        down, up = [normal(adapters, 1, rank, HIDDEN) for _ in widths], [normal(adapters, 1, n, rank) for n in widths]
        low, out = _zeros(len(widths), tokens, rank), normal(tokens, sum(widths))
        load("lora.ops.triton_ops.lora_shrink_op").lora_shrink(normal(tokens, HIDDEN), down, low, *routing, 1 / HIDDEN)
        load("lora.ops.triton_ops.lora_expand_op").lora_expand(low, up, out, *routing, add_inputs=True)


PROGRAMS = [experts, unified_attention, prefix_prefill, split_decoding, block_fp8, quantized_linear, batch_invariant]
PROGRAMS += [lora]
