"""Functions that belong to NVIDIA's GPUs rather than to the language."""

from tilec.language.extra import cuda, libdevice

__all__ = ["cuda", "libdevice"]
