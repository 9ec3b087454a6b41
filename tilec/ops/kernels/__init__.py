"""The kernels behind `tilec.ops`, each with the heuristic that configures it."""
