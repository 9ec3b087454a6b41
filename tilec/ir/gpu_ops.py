"""The ops that passes introduce as they map a kernel onto the GPU."""
