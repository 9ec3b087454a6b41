"""The tile language: the names that kernels use, as `tl`."""
