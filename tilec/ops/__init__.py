"""Ready kernels, written in the public language. They take NumPy, PyTorch or CuPy arrays and return the same kind."""

from tilec.ops._attention import attention
from tilec.ops._matmul import matmul
from tilec.ops._rows import layer_norm, rms_norm, softmax

__all__ = ["attention", "layer_norm", "matmul", "rms_norm", "softmax"]
