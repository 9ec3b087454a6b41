"""Reads a kernel's Python and builds its tile IR: names, control flow, inlined helpers and located errors."""

from tilec.frontend.kernel import build_module

__all__ = ["build_module"]
