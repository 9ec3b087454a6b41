"""Brings IR of version 1, from any stage, up to date. Each step acts only where it finds the old form."""

import json
import re

from mlir import ir

from tilec.ir import builder, hardware
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.gpu_ops import Mma, MmaStart, MmaWait, Role
from tilec.ir.module import FORMAT_VERSION, OPTIONS, REMARKS, VERSION
from tilec.ir.rewrite import erase, replace
from tilec.ir.traverse import walk
from tilec.ir.upstream import If

_RENAMED = {'"tile.take_baton"(': '"tile.order_wait"(', '"tile.pass_baton"(': '"tile.order_arrive"('}


def with_current_names(text: str) -> str:
    """Before parsing, since MLIR refuses an op that it does not know."""
    return re.sub("|".join(map(re.escape, _RENAMED)), lambda old: _RENAMED[old[0]], text)


def migrate(module: ir.Module) -> ir.Module:
    root = module.operation
    if (version := attribute(root, VERSION)) not in (1, None):
        return module
    if version:
        set_attribute(root, VERSION, FORMAT_VERSION)
        if isinstance(options := attribute(root, OPTIONS), ir.DictAttr):  # Warps and stages were not hints then.
            set_attribute(root, OPTIONS, {entry.name: entry.attr for entry in options} | {"planning": "given"})
    for name in (REMARKS, hardware.VIEWS, hardware.NOT_NEGATIVE, hardware.INTERFACE, hardware.LAUNCH):
        try:
            stored = attribute(root, name)
            data = json.loads(stored) if isinstance(stored, str) else [json.loads(entry.value) for entry in stored]
            set_attribute(root, name, data)
        except (TypeError, ValueError, AttributeError, RecursionError):
            continue  # It is absent or current, or the verifier will say what is wrong with it.
    is_scheduled = bool(walk(root, MmaWait)) and not walk(root, MmaStart)
    for op in reversed(walk(root)):
        if "tile.afresh" in op.attributes:
            set_attribute(op, hardware.REMATERIALIZED, attribute(op, "tile.afresh"))
            del op.attributes["tile.afresh"]
        with builder.before(op):
            if op.name == "scf.execute_region" and "tile.role" in op.attributes and not op.results:
                role = Role(attribute(op, "tile.role"), attribute(op, "tile.warps", 0), attribute(op, "tile.copies", 1))
                op.regions[0].blocks[0].append_to(builder.create(If.name, [role.result], [], 2).regions[0])
                erase(op)
            elif is_scheduled and isinstance(op, Mma) and op.unit == "wgmma":
                replace(op, MmaStart(op.a, op.b, op.accumulator, op.result.type, op.unit, op.grid).results)
                erase(op)
    return module
