"""DeepGEMM's table: `tilec.ops.fp8` against cuBLAS's block-scaled product, and against the same kernel in Triton."""
