"""The ops as PyTorch operators, `torch.ops.tilec.*`: their shapes on fake tensors, gradients and autocast."""

from tilec.ops._operators import attention, fp8, products, rows  # noqa: F401 - each defines its own
