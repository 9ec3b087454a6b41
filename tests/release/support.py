"""What the writer and the tests share. Like them, it uses only what a release offers."""

import contextlib
import functools
import importlib
import inspect
import io
import linecache
import pkgutil
import re
import tomllib
import types
from pathlib import Path

import tilec

ROOT = Path(__file__).parents[2]
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/programs.py"))
ARCHIVE = "stored.tar.xz"


def command(program, *words):
    """Runs `tilec` or `tilec-opt` in this process, and gives what it prints."""
    entry = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"][program]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as output:
        try:
            status = pkgutil.resolve_name(entry)([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    assert not status, f"{program} {' '.join(map(str, words))}"
    return output.buffer.getvalue().decode()


def flags_of(*words):
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z0-9-]*", command(*words, "--help").partition("Any other")[0])))


def programs_of(release):
    """A fresh copy, whose kernels have compiled nothing. Its file has a bare name, which is what IR records."""
    module, source = types.ModuleType("programs"), (release / "programs.py").read_text()
    linecache.cache["programs.py"] = len(source), None, source.splitlines(keepends=True), "programs.py"
    exec(compile(source, "programs.py", "exec"), vars(module))
    return module


def samples(programs, stored):
    """How to get each object whose class has no public name, or whose attributes only an instance has."""
    from tilec import layout, superopt

    def compiled():
        return programs.row_sums_call().check(programs.row_sums)

    def report():
        torch, inductor = map(importlib.import_module, ("torch", "tilec.inductor"))
        x = torch.ones(16, 16, dtype=torch.float16)
        torch.compile(lambda x: x @ x, backend="tilec", options={"tilec.tune": False})(x)
        return inductor.report(clear=True)

    mma, tile = layout.TiledMma(layout.mma_sync_atom("f16"), (2, 2)), layout.Layout((32, 16))
    makers = {
        "kernel": lambda: programs.row_sums,
        "compiled": compiled,
        "options": lambda: compiled().options,
        "plan": lambda: compiled().plan,
        "config": lambda: tilec.Config({}),
        "tuned": lambda: programs.tuned(None),
        "saved": lambda: tilec.load(stored / "kernels/reduction-sm_80.tilec"),
        "edited": lambda: tilec.from_ir(compiled().asm["tile"]),
        "fused": lambda: superopt.load(stored / "search"),
        "report": (report := functools.cache(report)),
        "report_entry": lambda: report().entries[0],
        "descriptor": lambda: tilec.TensorDescriptor.from_tensor(programs.integers(16, 16), [16, 16]),
        "layout": lambda: tile,
        "swizzled": lambda: layout.SwizzledLayout(layout.Swizzle(3, 3, 3), tile),
        "mma_atom": lambda: layout.mma_sync_atom("f16"),
        "copy_atom": lambda: layout.ldmatrix_atom(4),
        "tiled_mma": lambda: mma,
        "tiled_copy": lambda: layout.TiledCopy(layout.ldmatrix_atom(4), mma.a, (32, 16)),
        "partition": lambda: mma.partition_c(tile, 0),
        "picture": lambda: layout.draw(tile),
    }
    return {name: functools.cache(make) for name, make in makers.items()}


def signature_of(value):
    """With no annotations, and `...` for a default that is not a literal. None if there is nothing to call."""
    if not callable(value) or (getattr(value, "__module__", None) and not value.__module__.startswith("tilec")):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None

    def plain(parameter):
        is_literal = parameter.default is parameter.empty or re.fullmatch(
            r"(None|True|False|[-+.e\d]+|'\w*'|[(), ])+", repr(parameter.default)
        )
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_literal else ...)

    return inspect.Signature([*map(plain, parameters)])


def breaks(old, new):
    """The ways in which a call that fits the signature `old` would not fit `new`, or would mean something else."""
    found, positions = [], list(new.parameters)
    kinds = {parameter.kind for parameter in new.parameters.values()}
    for position, was in enumerate(old.parameters.values()):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            found += [f"{was} is gone"] * (was.kind not in kinds)
            continue
        is_nameless = was.kind == was.POSITIONAL_ONLY and position < len(positions)
        now = new.parameters.get(positions[position] if is_nameless else was.name)
        if now is None:
            found.append(f"{was.name} is gone")
        elif was.kind != was.KEYWORD_ONLY and (positions.index(now.name) != position or now.kind == now.KEYWORD_ONLY):
            found.append(f"{was.name} has moved")
        elif now.kind == now.POSITIONAL_ONLY != was.kind:
            found.append(f"{was.name} is no longer a keyword")
        elif was.default is not was.empty and repr(now.default) != repr(was.default):
            found.append(f"{was.name} has another default")
    required = [p for p in new.parameters.values() if p.default is p.empty and "VAR" not in p.kind.name]
    return found + [
        f"{p.name} is new, and has no default"
        for p in required
        if p.name not in old.parameters and p.kind != p.POSITIONAL_ONLY
    ]
