"""Passes by name. A pass is a function that edits a module in place and keeps no state outside it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilec.errors import Error

if TYPE_CHECKING:
    from mlir import ir


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[ir.Module], None]

    @property
    def is_outside(self) -> bool:
        """Whether it is a user's, and not one of tilec's own."""
        return not str(self.run.__module__).startswith("tilec.")


PASSES: dict[str, Pass] = {}
_REVISIONS: dict[str, Pass] = {}
"""Users' passes as `name@number`, so that two definitions of one name never share compiled code."""


def name_of(run: Callable[[ir.Module], None]) -> str:
    return run.__name__.replace("_", "-")


def tile_pass(run: Callable[[ir.Module], None]) -> Callable[[ir.Module], None]:
    """Makes a function of an `mlir.ir.Module` a pass: `some_name` becomes `some-name`.

    The first line of its docstring is its summary.
    """
    if not inspect.isfunction(run) or not run.__name__.isidentifier():
        raise Error(f"a pass must be a function defined with `def`, not {run!r}")
    new = Pass(name_of(run), (inspect.getdoc(run) or "").partition("\n")[0], run)
    if new.name in PASSES and PASSES[new.name].is_outside != new.is_outside:
        raise Error(f"tilec has a pass named {new.name} already; rename yours")
    if new.is_outside:
        _REVISIONS[f"{new.name}@{len(_REVISIONS)}"] = new
    PASSES[new.name] = new
    return run


def revision_of(run: Callable[[ir.Module], None]) -> str:
    """The name that stands for this very function in a pipeline."""
    for name, known in (*_REVISIONS.items(), *PASSES.items()):
        if known.run is run:
            return name
    raise Error(f"{getattr(run, '__name__', run)!r} is not a pass; decorate it with @tilec.tile_pass")


def find_pass(name: str) -> Pass | None:
    """IR from another process names revisions that this one lacks, and gets the latest."""
    return _REVISIONS.get(name) or PASSES.get(name.partition("@")[0])
