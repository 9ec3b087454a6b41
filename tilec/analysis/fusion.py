"""Which products must be rounded by themselves, so that a result does not depend on how far a loop is unrolled."""

from mlir import ir

from tilec.ir.declare import Op, Trait
from tilec.ir.hardware import UNFUSED
from tilec.ir.traverse import applies, users
from tilec.ir.upstream import For, If, Yield


def is_carried_product(op: Op) -> bool:
    """It would fuse with the next trip's sum only where the loop is unrolled, and that may depend on the grid."""
    return applies(op, "mulf", "divf") and (UNFUSED in op.attributes or _is_carried(op.result))


def _is_carried(value: ir.Value) -> bool:
    """As it is, or through ops that leave no instruction between a product and a sum."""
    for user in users(value):
        owner = user.parent if isinstance(user, Yield) else user
        if isinstance(owner, For):
            return True
        if isinstance(owner, If):
            passed = [result for result, given in zip(owner.results, user.operands, strict=True) if given == value]
        else:
            passed = list(user.results) if user.has(Trait.COPIES_ELEMENTS) or applies(user, "negf") else []
        if any(map(_is_carried, passed)):
            return True
    return False
