"""The programs that compare tilec with Triton or with itself, as far as they go with no GPU."""

import collections

import numpy as np

from benchmarks import compile_scaling, edge_values
from benchmarks.edge_ops import OPS


def test_the_edge_table_finds_a_planted_difference_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")  # The runs change it, and this puts it back.
    results = {runner: edge_values.run(runner, "float8e5", tmp_path) for runner in ("interp", "folding", "sim")}
    counts = collections.Counter()
    assert [*edge_values.compare("float8e5", ("folding", "interp"), results, counts)] == []
    widening = next(op for op in OPS if op.expression == "x.to(tl.float32)")
    results["sim"][widening].view(np.float64)[0] = -0.0
    (line,) = edge_values.compare("float8e5", ("sim", "interp"), results, counts)
    assert line.endswith("1 of 16; 0 -> -0 / 0") and counts[("sim", "interp"), "differ"] == 1


def test_the_scaling_kernels_grow_with_their_steps(monkeypatch):
    def length(kind, steps):
        kernel = compile_scaling.kernel_of(kind, steps)
        return len(kernel.warmup(np.float16, np.float32, 4096, grid=(4,)).asm["tile"])

    monkeypatch.setenv("TILEC_BACKEND", "interp")
    assert all(length(kind, 1) < length(kind, 3) for kind in compile_scaling.STEPS)
