"""Unedited kernels of other packages, under Triton and under tilec."""
