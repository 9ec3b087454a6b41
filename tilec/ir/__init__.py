"""The `tile` dialect: its declarations, verifier, builders and rewriting helpers."""

import ctypes
import sys
from types import ModuleType

from mlir import ir

_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _hash_by_identity(op: ir.Operation) -> int:
    return int(_address_in(op._CAPIPtr, b"mlir.ir.Operation._CAPIPtr")) >> 4


# MLIR 22 compares ops by identity but hashes them by content, so a set would lose an op as soon as it was edited.
ir.Operation.__hash__ = ir.OpView.__hash__ = _hash_by_identity

# The bindings try to import this at every sight of a tile op, until they succeed.
sys.modules.setdefault("mlir.dialects.tile", ModuleType("mlir.dialects.tile"))
