"""Searches the regions of the cases at their real sizes, into a folder for `--search`. It needs egglog and no GPU."""

import argparse
import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import torch

from benchmarks.pytorch.cases import case_named
from tilec.inductor import report
from tilec.inductor.graph_pass import GemmPass


class _Searched(BaseException):
    """Ends a compilation, whose code for the CPU is of no use."""


def _search_and_stop(graph) -> None:
    GemmPass(searches=True)(graph)
    raise _Searched


def search(name: str) -> None:
    model, inputs = case_named(name).build("meta")
    options = {"post_grad_custom_post_pass": _search_and_stop}
    with torch.no_grad(), contextlib.suppress(_Searched):
        compiled = torch.compile(model.to_empty(device="cpu"), dynamic=False, options=options)
        compiled(*(torch.empty_like(each, device="cpu") for each in inputs))
    print(name, *report(clear=True).regions, sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pytorch.searches", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", default=("layer-1", "layer-16"), metavar="CASE")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TILEC_BACKEND": "interp", "TILEC_CACHE_DIR": cache}
        Path(cache, "searches").mkdir()
        for name in flags.cases:
            search(name)
        shutil.copytree(Path(cache, "searches"), flags.folder, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
