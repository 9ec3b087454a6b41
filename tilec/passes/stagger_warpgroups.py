"""Makes a consumer's warpgroups start their dots in turn, so that one's arithmetic runs under another's dots.

Left alone they fall into step: all want the tensor cores at once, and then all leave them idle.
"""

from itertools import dropwhile, takewhile

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.hardware import CONSUMER, COPIES, WARPS, is_wgmma, role_named
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.traverse import body_of, is_elementwise, ops_in, owner_of, walk
from tilec.ir.types import is_tile
from tilec.passes.registry import tile_pass
from tilec.target import WARPGROUP_WARPS

_ON_ITS_OWN = (
    "tile.mma", "tile.ring_buffer", "tile.transposed", "tile.splat", "tile.broadcast", "tile.reshape", "arith.constant",
)  # fmt: skip
"""What a warpgroup can finish while the others wait for the baton."""


@tile_pass
def stagger_warpgroups(module: ir.Module) -> None:
    """Pass a baton among warpgroups, without which none starts a trip's dots."""
    consumer = role_named(kernel_of(module), CONSUMER)
    if consumer is None or options_of(module).ping_pong is False:
        return
    if attribute(consumer, WARPS) == WARPGROUP_WARPS or attribute(consumer, COPIES, 1) > 1:
        return
    for loop in walk(consumer, "scf.for"):
        ops = ops_in(body_of(loop))
        if walk(loop, "scf.for", "scf.while") or not any(is_wgmma(op) and is_tile(op.operands[0]) for op in ops):
            continue
        opening = takewhile(_is_on_its_own, dropwhile(lambda op: not is_wgmma(op), ops))
        if dots := list(filter(is_wgmma, opening)):
            with builder.before(dots[0]):
                builder.create("tile.take_baton")
            with builder.after(dots[-1]):
                builder.create("tile.pass_baton")
            remark(module, dots[0], "dot: warpgroups start it in turn")


def _is_on_its_own(op: ir.Operation) -> bool:
    if op.name == "tile.ring_wait":  # Without mbarriers, it ends in a barrier of all the warpgroups.
        return bool(attribute(owner_of(op.operands[0]), "signal") == "mbarriers")
    return op.name in _ON_ITS_OWN or (is_elementwise(op) and op.name != "tile.inline_ptx")
