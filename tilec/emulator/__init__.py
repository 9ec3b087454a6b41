"""Kernels on the CPU: an interpreter of tile IR and a simulator of the lowered NVVM module, both on NumPy."""
