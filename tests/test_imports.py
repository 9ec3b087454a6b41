"""Imports run downward only, and the light parts of the package stay light."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import tilec

PACKAGE = Path(tilec.__file__).parent
FILES = {path.stem for path in PACKAGE.glob("*.py")} - {"__init__"}
LEAVES = FILES - {"testing", "kernels"} | {"targets"}
BELOW_BACKEND = {"passes", "analysis", "ir", "layout"}
BELOW_RUNTIME = {"emulator", "backend", "frontend", "language", *BELOW_BACKEND}
BELOW_THE_TOP = {"__init__", "superopt", "ops", "testing", "tuning", "runtime", *BELOW_RUNTIME}
MAY_IMPORT = {
    "profiler": {"compare", "explain", *BELOW_THE_TOP},
    "cli": {"profiler", "compare", "compat", "explain", *BELOW_THE_TOP},
    "compare": {"compat", *BELOW_THE_TOP},
    "explain": BELOW_RUNTIME,
    "inductor": {"compat", *BELOW_THE_TOP},
    "compat": BELOW_THE_TOP,
    "superopt": BELOW_THE_TOP,
    "ops": BELOW_THE_TOP - {"superopt"},
    "kernels": {"inductor", "tuning", "runtime"},
    "testing": {"tuning", "runtime"},
    "tuning": {"runtime", *BELOW_RUNTIME},
    "runtime": BELOW_RUNTIME,
    "emulator": {"ir", "layout"},
    "backend": {"language", *BELOW_BACKEND},
    "passes": {"analysis", "ir", "layout"},
    "analysis": {"ir", "layout"},
    "frontend": {"language", "ir"},
    "ir": {"layout"},
    "language": set(),
    "layout": set(),
    **{leaf: set() for leaf in LEAVES},
}
PARTS = sorted({path.parent.name for path in PACKAGE.glob("*/__init__.py")} | FILES)


def imports_of(part):
    """Every dotted name that the part imports, inside functions too, with the place."""
    for path in [PACKAGE / f"{part}.py"] if part in {*FILES, "__init__"} else (PACKAGE / part).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                place = f"{path.relative_to(PACKAGE)}:{node.lineno}"
                assert not getattr(node, "level", 0), f"{place} is a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((f"{prefix}{alias.name}".split("."), place) for alias in node.names)


@pytest.mark.parametrize("part", PARTS)
def test_imports_run_downward(part):
    allowed = {part, *LEAVES, *MAY_IMPORT[part]}
    upward = [
        f"{place} imports {'.'.join(name)}"
        for name, place in imports_of(part)
        if name[0] == "tilec" and (name[1] if name[1:2] and name[1] in PARTS else "__init__") not in allowed
    ]
    assert upward == []


def imports_by_folder():
    """For each folder, which of its files and sub-folders import which. `__init__` is a file like any other."""
    modules = {path.relative_to(PACKAGE.parent).with_suffix("").parts for path in PACKAGE.rglob("*.py")}
    graphs = defaultdict(lambda: defaultdict(set))
    for name, place in (found for part in [*PARTS, "__init__"] for found in imports_of(part)):
        importer = ("tilec", *Path(place.partition(":")[0]).with_suffix("").parts)
        choices = tuple(name), (*name, "__init__"), tuple(name[:-1]), (*name[:-1], "__init__")
        imported = next((choice for choice in choices if choice in modules), importer)
        if imported != importer:
            depth = next(depth for depth, (a, b) in enumerate(zip(importer, imported)) if a != b)
            graphs["/".join(importer[:depth])][importer[depth]].add(imported[depth])
    return graphs


def test_no_folder_has_an_import_circle():
    circles = {}
    for folder, graph in imports_by_folder().items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            circles[folder] = " imports ".join(reversed(error.args[1]))
    assert circles == {}


@pytest.mark.parametrize("part", ["language", "layout", "runtime", *sorted(LEAVES)])
def test_the_light_parts_name_neither_mlir_nor_llvm(part):
    assert [place for name, place in imports_of(part) if name[0] in ("mlir", "llvmlite")] == []


def test_the_runtime_loads_no_compiler_framework_or_driver():
    script = "import sys, tilec, tilec.language, tilec.backend.compiler; tilec.jit; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True, check=True
    )
    loaded = done.stdout.split()
    assert "tilec.runtime.jit" in loaded
    assert [name for name in loaded if name.startswith(("mlir", "llvmlite", "torch", "cupy", "cuda.bindings"))] == []


def test_a_compile_leaves_out_the_slow_imports_that_it_does_not_need(tmp_path):
    script = tmp_path / "compile.py"
    script.write_text("""
import sys, tilec, tilec.language as tl
@tilec.jit
def kernel(x, y, n):
    at = tl.arange(0, 256)
    first, second = tl.load(x + at, at < n, other=-float("inf")), tl.load(y + at, at < n, other=0.0)
    tl.store(x + at, first * 2 + second.to(tl.bfloat16) + tl.load(x + n + at, at < n, other=0))
assert ".entry" in kernel.warmup(tl.bfloat16, tl.float8e4nv, 200).asm["ptx"]
assert not {"ml_dtypes", "mlir.dialects.llvm", "mlir.dialects.nvvm"} & sys.modules.keys()

# A user's passes still get upstream's classes.
@tilec.tile_pass
def before(module):
    assert any(getattr(op, "literal_value", None) == 2 for op in module.body.operations[0].body.blocks[0])
@tilec.tile_pass
def after(module):
    assert type(list(module.body.operations)[-1]).__name__ == "LLVMFuncOp"
assert kernel.warmup(tl.bfloat16, tl.float8e4nv, 200, pipeline=[before, *tilec.default_pipeline(), after]).asm["ptx"]
""")
    settings = {"PYTHONPATH": str(PACKAGE.parent), "TILEC_BACKEND": "", "TILEC_TARGET": "sm_90a"}
    subprocess.run([sys.executable, script], env=os.environ | settings, check=True)


def test_private_names_of_pytorch_stay_in_one_file():
    private = re.compile(r"""torch(?:"\]|\.\w+)*\._[A-Za-z]|from torch\S* import _|_torchdynamo|\b_C\.""")
    assert [path for path in PACKAGE.rglob("*.py") if private.search(path.read_text())] == [
        PACKAGE / "torch_private.py"
    ]


def test_every_public_name_exists():
    assert all(getattr(tilec, name) for name in tilec.__all__)
