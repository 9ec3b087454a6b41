"""Maps tiles onto warps and clusters, dots onto tensor cores, and their operands into shared memory."""
