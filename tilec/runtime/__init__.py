"""Kernels as users hold them (`jit`, `saved`, `edited`, `wrappers`), and what launches them."""
