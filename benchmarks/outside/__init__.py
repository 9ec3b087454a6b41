"""Unedited kernels of other packages, under `tilec compare`."""
