"""The backend's pass on Inductor's decompositions, without Inductor's slow C++ compiler behind it."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    import torch

    from tilec.inductor import report

    monkeypatch.setenv("TILEC_BACKEND", "interp")
    torch.manual_seed(0)
    report(clear=True)


@pytest.fixture
def rewritten():
    """Compiles a function. Its `graphs` are the forward one, and the backward one once that has run."""
    from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    from tilec.inductor.graph_pass import GemmPass

    def compile_function(function, dynamic=False):
        graphs = []

        def compile_graph(module, _):
            remove_noop_ops(module.graph)
            GemmPass()(module.graph)
            module.graph.lint()
            module.recompile()
            graphs.append(module.graph)
            return make_boxed_func(module)

        compiled = aot_function(
            function,
            compile_graph,
            partition_fn=min_cut_rematerialization_partition,
            decompositions=select_decomp_table(),
            dynamic=dynamic,
        )
        compiled.graphs = graphs
        return compiled

    return compile_function
