"""Passes by name. A pass is a function that edits a module in place and keeps no state outside it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[ir.Module], None]


PASSES: dict[str, Pass] = {}


def name_of(run: Callable[[ir.Module], None]) -> str:
    return run.__name__.replace("_", "-")


def tile_pass(run: Callable[[ir.Module], None]) -> Callable[[ir.Module], None]:
    """Registers `some_name` as `some-name`. The first line of its docstring is its summary."""
    name = name_of(run)
    PASSES[name] = Pass(name, (inspect.getdoc(run) or "").partition("\n")[0], run)
    return run
