"""Passes by name. A pass is a function that edits a module in place and keeps no state outside it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from tilec.errors import Error

if TYPE_CHECKING:
    from mlir import ir

    from tilec.ir.declare import Op
    from tilec.targets import Target

Run: TypeAlias = "Callable[[ir.Module], None]"


@dataclass(frozen=True)
class Invariant:
    """What a pass makes true, and later passes rely on."""

    text: str
    """Completes "it needs ..."."""
    find_breach: Callable[[ir.Module], Op | None]
    is_lasting: bool = False
    """No later pass can undo it, so it is not checked again."""


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Run
    needs: Sequence[str] = ()
    ensures: Invariant | None = None
    only_if: Callable[[Target], bool] | None = None

    @property
    def is_outside(self) -> bool:
        """Whether its name does not say what it does: it is a user's, or it was made for one launch."""
        return not str(self.run.__module__).startswith("tilec.") or "<locals>" in self.run.__qualname__


PASSES: dict[str, Pass] = {}
RETIRED = {"interleave-dots": "overlap-dots"}
_REVISIONS: dict[str, Pass] = {}
"""Outside passes as `name@number`, so that two definitions of one name never share compiled code."""


@overload
def tile_pass(run: Run) -> Run: ...
@overload
def tile_pass(
    *, needs: Sequence[str] = (), ensures: Invariant | None = None, only_if: Callable[[Target], bool] | None = None
) -> Callable[[Run], Run]: ...
def tile_pass(run: Any = None, **declared: Any) -> Any:
    """Makes a function of an `mlir.ir.Module` a pass: `some_name` becomes `some-name`.

    The first line of its docstring is its summary. It is refused IR that lacks what the passes in `needs` ensure, and
    is skipped on a target for which `only_if` is false.
    """
    if run is None and declared:
        return functools.partial(tile_pass, **declared)
    if not inspect.isfunction(run) or not run.__name__.isidentifier():
        raise Error(f"a pass must be a function defined with `def`, not {run!r}")
    new = Pass(run.__name__.replace("_", "-"), (inspect.getdoc(run) or "").partition("\n")[0], run, **declared)
    if new.name in PASSES and PASSES[new.name].is_outside != new.is_outside:
        raise Error(f"tilec has a pass named {new.name} already; rename yours")
    if new.is_outside:
        _REVISIONS[f"{new.name}@{len(_REVISIONS)}"] = new
    PASSES[new.name] = new
    return run


def revision_of(run: Run) -> str:
    """The name that stands for this very function in a pipeline."""
    for name, known in (*_REVISIONS.items(), *PASSES.items()):
        if known.run is run:
            return name
    raise Error(f"{getattr(run, '__name__', run)!r} is not a pass; decorate it with @tilec.tile_pass")


def find_pass(name: str) -> Pass | None:
    """IR from another process names revisions that this one lacks, and gets the latest."""
    return _REVISIONS.get(name) or PASSES.get(RETIRED.get(name, name.partition("@")[0]))


def with_successors(names: Sequence[str]) -> list[str]:
    """A retired pass becomes the one that does its work now, unless that is there already."""
    return [RETIRED.get(name, name) for name in names if RETIRED.get(name) not in names]
