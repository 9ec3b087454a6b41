"""Gives regions of a graph to the superoptimizer, and takes its kernels where they win."""
