"""Puts a kernel in the one form that later stages read. Nothing here knows the GPU."""
