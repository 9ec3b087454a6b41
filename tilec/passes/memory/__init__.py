"""Decides how each tile travels from global memory: by TMA or by threads, and through which ring."""
