"""Writes docs/language-reference.md from the docstrings: `python -m tilec.language.reference`."""

import inspect
import sys
import textwrap
from pathlib import Path
from typing import Any

from tilec import language as tl
from tilec.language.extra import libdevice

PAGE = Path(__file__).parents[2] / "docs" / "language-reference.md"
_WIDTH = 120
_SECTIONS = {
    "Values and types": ("values", "emitter", "constants", "casts", "aggregates", "dtypes", "language"),
    "Programs and hints": ("program",),
    "Loops": ("loops",),
    "Shapes": ("shapes",),
    "Memory": ("memory", "blocks"),
    "Atomics": ("atomics", "polling"),
    "Arithmetic": ("arithmetic", "math"),
    "Matrix products": ("dots",),
    "Reductions and scans": ("reductions",),
    "Sorting": ("sorting",),
    "Random numbers": ("random",),
    "Debugging": ("debug",),
    "Inline PTX and scalar functions": ("foreign", "libdevice_calls"),
    "The GPU": ("cuda", "target_info"),
}
_INTRODUCTION = """# Language reference

Every name in `tilec.language`, imported as `tl`. [The language](language.md) has the typing rules and the Python that a
kernel may use. `python -m tilec.language.reference` writes this page from the docstrings."""


def entries() -> dict[str, Any]:
    """The public functions and classes, by their names after `tl.`."""
    found = {name: getattr(tl, name) for name in tl.__all__}
    found |= {f"extra.cuda.{name}": getattr(tl.extra.cuda, name) for name in tl.extra.cuda.__all__}
    found |= {f"target_info.{name}": getattr(tl.target_info, name) for name in tl.target_info.__all__}
    return {name: value for name, value in found.items() if callable(value) and value.__module__ != "builtins"}


def section_of(value: Any) -> str:
    module = value.__module__.rpartition(".")[2]
    return next(title for title, modules in _SECTIONS.items() if module in modules)


def _parameters(value: Any) -> str:
    is_made_by_kernels = value in (tl.range, tl.static_range, tl.condition, tl.pointer_type, tl.constexpr)
    if inspect.isclass(value) and not is_made_by_kernels:
        return ""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    return str(inspect.Signature(bare)).replace(repr(tl.PropagateNan.NONE), "PropagateNan.NONE")


def _entry(name: str, value: Any) -> str:
    method = f"\n\nAlso a method: `x.{name}(...)`." if getattr(tl.tensor, name, None) is value else ""
    return f"### `{name}`\n\n`tl.{name}{_parameters(value)}`\n\n{inspect.getdoc(value)}{method}"


def _listed(names: list[str]) -> str:
    return textwrap.fill(" ".join(f"`{name}`" for name in names), _WIDTH)


def render() -> str:
    parts = [_INTRODUCTION]
    for title in _SECTIONS:
        parts.append(f"## {title}")
        parts += [_entry(name, value) for name, value in sorted(entries().items()) if section_of(value) == title]
    parts += ["## Element types", _listed([name for name in tl.__all__ if isinstance(getattr(tl, name), tl.dtype)])]
    parts += ["## `tl.extra.libdevice`", inspect.getdoc(libdevice) or "", _listed(libdevice.__all__)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    page = Path(sys.argv[1]) if sys.argv[1:] else PAGE
    page.write_text(render(), encoding="utf-8")
    print(f"wrote {page}")
