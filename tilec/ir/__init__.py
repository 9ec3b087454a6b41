"""The `tile` dialect: its declarations, verifier, builders and rewriting helpers."""

import sys
from types import ModuleType

from mlir import ir

from tilec.ir import gpu_ops, ops, upstream  # noqa: F401 - importing them declares their ops

# At every sight of a dialect's op, the bindings try to import its generated classes, until they succeed. `tile` has
# none. Those of `llvm` and `nvvm` are a megabyte of Python, which without cached bytecode takes longer to import than a
# kernel to compile. So their private list of packages to search now starts with one that is not on disk, and has
# these three as empty modules. An explicit import still gives the classes.
_NO_CLASSES = f"{__name__}.no_classes"
sys.modules.update({f"{_NO_CLASSES}.{name}": ModuleType(name) for name in ("tile", "llvm", "nvvm")})
ir._globals.dialect_search_modules = [_NO_CLASSES, *ir._globals.dialect_search_modules]
