"""Ready kernels, written in the public language. They take NumPy, PyTorch or CuPy arrays and return the same kind."""

import importlib

from tilec import import_hooks
from tilec.ops._attention import attention
from tilec.ops._cross_entropy import cross_entropy
from tilec.ops._decoding import latent_attention, paged_attention
from tilec.ops._experts import mixture_of_experts
from tilec.ops._matmul import matmul
from tilec.ops._packed import pack_weights, packed_matmul
from tilec.ops._rows import layer_norm, rms_norm, softmax

__all__ = [
    "attention",
    "cross_entropy",
    "latent_attention",
    "layer_norm",
    "matmul",
    "mixture_of_experts",
    "pack_weights",
    "packed_matmul",
    "paged_attention",
    "rms_norm",
    "softmax",
]

import_hooks.when_imported("torch", lambda torch: importlib.import_module("tilec.ops._operators"))
