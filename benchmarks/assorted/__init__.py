"""Kernels that users write, beyond the headline ones, against Triton on the same text."""
