"""Takes slots from the largest rings until the kernel fits in shared memory.

    %0 = tile.ring {slots = 4, slot_bytes = 65536}  ->  %0 = tile.ring {slots = 3, slot_bytes = 65536}

The plan only estimates shared memory. Here every buffer is known, and no ring's depth has been acted on yet. The rings
of a producer count at their fewest slots, and are left to `allocate-shared`, which also makes them grow.
"""

import itertools

from mlir import ir

from tilec.analysis.placement import buffers_of
from tilec.analysis.room import fits_at_fewest_slots
from tilec.ir.gpu_ops import Ring, RingPublish
from tilec.ir.hardware import is_specialized
from tilec.ir.module import kernel_of, remark
from tilec.ir.traverse import users, walk
from tilec.passes.registry import tile_pass


@tile_pass(needs=["assign-layouts"])
def fit_rings(module: ir.Module) -> None:
    """Give up stages of prefetch, if shared memory cannot hold them."""
    rings = [x for x in walk(kernel_of(module), Ring) if x.slots > 1 and not x.explicit and not is_specialized(x)]
    if not rings:
        return
    groups, buffers = _in_step(rings), buffers_of(module)
    shrunk: set[Ring] = set()
    while not fits_at_fewest_slots(module, buffers) and (deep := [g for g in groups if g[0].slots > 1]):
        for ring in max(deep, key=lambda group: sum(ring.slots * ring.slot_bytes for ring in group)):
            ring.slots -= 1
            shrunk.add(ring)
    for ring in filter(shrunk.__contains__, rings):
        remark(module, ring, f"load: shared memory has room for only {ring.slots} of its stages")


def _in_step(rings: list[Ring]) -> list[list[Ring]]:
    """The rings of one loop are filled together, so they must be equally deep."""
    groups: list[list[Ring]] = []
    loops = {ring: {user.parent for user in users(ring.result) if isinstance(user, RingPublish)} for ring in rings}
    for ring in rings:
        joined = [group for group in groups if any(loops[other] & loops[ring] for other in group)]
        groups = [group for group in groups if group not in joined] + [[ring, *itertools.chain(*joined)]]
    return groups
