"""A symbolic superoptimizer: from a function of tensors to proved, tuned, fused kernels."""

from tilec.superopt.functions import gelu, relu, rms_norm, silu, softmax
from tilec.superopt.optimized import Optimized, load, optimize

__all__ = ["Optimized", "gelu", "load", "optimize", "relu", "rms_norm", "silu", "softmax"]
