"""The `tile` dialect: its declarations, verifier, builders and rewriting helpers."""

import sys
from types import ModuleType

from tilec.ir import gpu_ops, ops, upstream  # noqa: F401 - importing them declares their ops

# The bindings try to import this at every sight of a tile op, until they succeed.
sys.modules.setdefault("mlir.dialects.tile", ModuleType("mlir.dialects.tile"))
