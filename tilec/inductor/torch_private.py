"""Names that release 0.1.0 offered from here. PyTorch's private names belong in `tilec/torch_private.py`."""

from tilec.torch_private import CustomGraphPass, comptime, register_backend

__all__ = ["CustomGraphPass", "comptime", "register_backend"]
