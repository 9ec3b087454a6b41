"""Compiles recorded launches under two commits, and lists the kernels whose code changed. See docs/replay.md."""
