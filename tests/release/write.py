"""Writes a release's files with this checkout's tilec: `python -m tests.release.write`. It needs the extras, no GPU."""

import ctypes
import importlib
import inspect
import json
import os
import pkgutil
import re
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import pytest

import tilec
from tests.release.support import ARCHIVE, ROOT, command, flags_of, programs_of, samples, signature_of
from tests.runtime.conftest import fake_gpu

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(?:python|sh)\n.*?^```$", re.MULTILINE | re.DOTALL)
KEPT_PAGES = ("ahead-of-time", "autotuning", "explicit-control", "layouts", "runtime", "tilec-opt", "writing-a-pass")
KEPT_EXAMPLES = ("hardware_tanh", "matmul", "softmax")
WITHOUT_ALL = {
    "tilec.errors": "LayoutError",
    "tilec.ir.traverse": "walk producer users constant_of is_pure effect_of",
    "tilec.ir.builder": "before after create value arith for_loop if_else",
    "tilec.ir.rewrite": "replace clone sweep",
    "tilec.ir.declare": "attribute",
    "tilec.ir.module": "kernel_of options_of remark",
}
"""What the manual offers from modules that have no `__all__`."""
COINCIDENCES = {"args", "blocks", "build", "compile", "cubin", "file", "passes", "signature"}
"""Members that share only their spelling with something in the manual."""


def _flags(programs, kind, target):
    function, flags, _ = programs.KERNELS[target][kind]
    return f"programs.py:{function}", *flags, f"--target={target}"


def write_kernels(programs):
    for folder in ("kernels", "ir"):
        os.mkdir(folder)
    for target, kinds in programs.KERNELS.items():
        for name, (kind, flags, _) in programs.SAVED.items():
            command("tilec", "compile", *_flags(programs, kind, target), *flags, "-o", f"kernels/{name}-{target}.tilec")
        for kind in kinds:
            for stage, flags in programs.STAGES.items():
                command("tilec-opt", *_flags(programs, kind, target), *flags, "-o", f"ir/{kind}-{target}-{stage}.mlir")


def write_tunings_and_cache(programs):
    """The second config wins, so that taking the first one unasked does not pass for remembering."""
    times = iter([2.0, 1.0, 3.0])
    with pytest.MonkeyPatch.context() as patch:
        driver = next(fixture := inspect.unwrap(fake_gpu)(patch))

        def copy(to, source, size, stream):
            ctypes.memmove(to, source, size)
            return (driver.CUresult.CUDA_SUCCESS,)

        driver.cuMemcpyDtoDAsync = copy
        patch.setenv("TILEC_CACHE_DIR", "cache")
        programs.increment_call().check(programs.tuned(lambda call, quantiles: next(times)))
        command("tilec", "tunings", "export", "tunings.json")
        next(fixture, None)


def write_search(programs):
    fused = tilec.superopt.optimize(programs.searched, programs.integers(8, 256), programs.integers(256, 256))
    assert fused.is_fused
    fused.save("search")


def write_recipes(programs):
    """Each with the tensors that its graph passes to the operator, and eager mode's result."""
    import torch

    importlib.import_module("tilec.inductor")
    recipes = {}
    for name, (function, inputs) in programs.graphs(torch).items():
        (compiled := torch.compile(function, backend="tilec"))(*inputs)
        with mock.patch.object(torch.ops.tilec.gemm, "default", wraps=torch.ops.tilec.gemm.default) as operator:
            compiled(*inputs)
        recipes[name] = *operator.call_args.args, function(*inputs)
    torch.save(recipes, "recipes.pt")


def write_manual():
    for folder in ("manual", "examples"):
        os.mkdir(folder)
    for page in KEPT_PAGES:
        Path(f"manual/{page}.md").write_text("\n\n".join(BLOCK.findall((ROOT / f"docs/{page}.md").read_text())) + "\n")
    for example in KEPT_EXAMPLES:
        shutil.copy(ROOT / f"examples/{example}.py", "examples")


def offered(programs):
    """Every name in an `__all__` or the manual, and those of their members that the manual's code mentions."""
    manual = "".join(page.read_text() for page in PAGES)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", manual, re.DOTALL)))) - COINCIDENCES
    names = {}

    def add(path, value):
        names[path] = None if (signature := signature_of(value)) is None else str(signature).replace("Ellipsis", "...")

    def add_members(path, owner):
        for member in dir(owner):
            if member in words and not member.startswith("_"):
                found = inspect.getattr_static(owner, member, None)
                add(f"{path}{member}", getattr(owner, member) if inspect.isroutine(found) else None)

    modules = [each.name for each in pkgutil.walk_packages(tilec.__path__, "tilec.") if "__main__" not in each.name]
    for module in map(importlib.import_module, ["tilec", *modules]):
        for name in [*getattr(module, "__all__", ()), *WITHOUT_ALL.get(module.__name__, "").split()]:
            add(path := f"{module.__name__}:{name}", value := getattr(module, name))
            if inspect.isclass(value) and value.__module__.startswith("tilec") and not issubclass(value, tuple):
                add_members(f"{path}.", value)
    for name, make in samples(programs, Path()).items():
        add_members(f"{name}:", make())

    subcommands = re.findall(r"^    (\w+)", command("tilec", "--help"), re.MULTILINE)
    commands = ["tilec", "tilec-opt", *(f"tilec {name}" for name in subcommands)]
    commands += sorted(set(re.findall(r"^(tilec (?:cache|tunings) [a-z]+)", manual, re.MULTILINE)))
    return {
        "names": names,
        "commands": {name: " ".join(flags_of(*name.split())) for name in commands},
        "environment": sorted(set(re.findall(r"TILEC_[A-Z_]+", manual))),
        "pipeline": tilec.default_pipeline(),
    }


def _refuse_local_paths(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        content = path.read_bytes()
        if re.match(rb"tilec [a-z-]+ \d+ ", content):
            content = zlib.decompress(content.partition(b"\n")[2])
        for place in (ROOT, folder, Path(tilec.__file__).parent, Path(os.__file__).parent):
            assert bytes(place) not in content, f"{path.name} names {place}"


def _anonymous(entry):
    return entry.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main():
    release = Path(__file__).parent / tilec.__version__
    if (release / ARCHIVE).exists():
        raise SystemExit(f"{release / ARCHIVE} is written already, and a release's files never change")
    os.environ.update(TILEC_BACKEND="interp", TILEC_CACHE_DIR="off", TILEC_JOBS="1")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copy(release / "programs.py", ".")
        for write in (write_kernels, write_tunings_and_cache, write_search, write_recipes):
            write(programs_of(release))
        write_manual()
        names = offered(programs_of(release))
        os.remove("programs.py")
        shutil.rmtree("__pycache__", ignore_errors=True)
        _refuse_local_paths(Path(folder))
        (release / "offered.json").write_text(json.dumps(names, indent=0) + "\n")
        with tarfile.open(release / ARCHIVE, "w:xz") as archive:
            archive.add(".", filter=_anonymous)


if __name__ == "__main__":
    main()
