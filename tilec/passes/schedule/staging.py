"""For `assign-layouts`: whether unaligned rows pass through shared memory, and how the warps then divide the tile.

Warps on different rows get longer pieces, which cost less for each element. But those take more shared memory, and a
reduction down the columns must cross between the warps.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from mlir import ir

from tilec.analysis.occupancy import occupancy
from tilec.analysis.placement import buffers_of, place
from tilec.analysis.shared_memory import partials_bytes, piece_bytes, warp_digits
from tilec.errors import LayoutError
from tilec.ir.declare import attribute
from tilec.ir.hardware import PLANNED_BLOCKS, programs_per_block
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Reduce, ThreadAccess
from tilec.ir.traverse import walk
from tilec.layout.registers import RegisterLayout
from tilec.passes.schedule.access_widths import AccessFacts, cost_of_run, weight_of
from tilec.targets import WARP_SIZE
from tilec.targets.rates import STAGED_ELEMENT

_NO_ROOM = "unaligned rows: not moved as vectors, as shared memory has no room to stage them"


def staged_if_cheaper(
    module: ir.Module,
    plain: RegisterLayout,
    cost: float,
    accesses: list[AccessFacts],
    reductions_in: Callable[[RegisterLayout], Iterable[tuple[Reduce, RegisterLayout]]],
) -> RegisterLayout:
    """`cost` is that of the accesses in the plain layout.

    `reductions_in` gives the reductions that would follow a layout of the tile, each with the layout that it would get.
    """
    axis, stageable = accesses[0].axis or 0, [access.op for access in accesses if access.may_stage]

    def exchanges(layout: RegisterLayout) -> float:
        words = sum(_words_exchanged(op, given) * weight_of(op) for op, given in reductions_in(layout))
        return words / len(layout.values) * STAGED_ELEMENT / 2

    def has_room(layout: RegisterLayout) -> bool:
        staging = options_of(module).num_warps * max(piece_bytes(op, layout, axis) for op in stageable)
        partials = max((partials_bytes(*each) for each in reductions_in(layout)), default=0)
        return not _is_crowded(module, staging + partials)

    cost += exchanges(plain)
    costs = {
        pieces: sum(cost_of_run(access, axis, 1, pieces) for access in accesses) + exchanges(pieces)
        for pieces in _in_pieces(plain, axis)
    }
    cheaper = sorted((pieces for pieces in costs if costs[pieces] < cost), key=costs.__getitem__)
    chosen = next(filter(has_room, cheaper), None)
    for op in stageable if cheaper and chosen is None else ():
        remark(module, op, _NO_ROOM)
    return chosen or plain


def _in_pieces(plain: RegisterLayout, axis: int) -> Iterator[RegisterLayout]:
    others = [each for each, extent in enumerate(plain.shape) if each != axis and extent > 1]
    for count in range(len(others) + 1):
        for whole in itertools.combinations(others, count):
            with contextlib.suppress(LayoutError):
                yield RegisterLayout.in_pieces(plain.shape, plain.thread_count, axis, whole)


def _words_exchanged(op: Reduce, layout: RegisterLayout) -> float:
    """A thread writes its partial results to shared memory, and reads those of every warp."""
    parts = math.prod(digit.mode.extent for digit in warp_digits(layout, op.axis))
    results = len(op.tiles) * len(layout.values) / len(layout.offsets_along(op.axis))
    return results * (1 + parts) if parts > 1 else 0


def _is_crowded(module: ir.Module, program_bytes: int) -> bool:
    """Whether a multiprocessor would lose any of the blocks that the plan counts on."""
    programs, options = programs_per_block(module), options_of(module)
    threads = options.num_warps * WARP_SIZE * programs
    resident = occupancy(options, threads=threads, registers=1, shared_bytes=program_bytes * programs).blocks
    return bool(resident < attribute(module.operation, PLANNED_BLOCKS, 1))


def unstage_if_crowded(module: ir.Module) -> None:
    """The kernel's other buffers are known only once every tile has a layout."""
    staged = [op for op in walk(kernel_of(module), ThreadAccess) if op.staged]
    if staged and _is_crowded(module, place(module, buffers_of(module)).bytes):
        for op in staged:
            op.staged = False
            remark(module, op, _NO_ROOM)
