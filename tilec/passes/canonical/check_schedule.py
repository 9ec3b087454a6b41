"""Checks the ops that a kernel got from `tilec.language.hopper`, and refuses what the hardware cannot do.

    %c = tile.mma %a, %b, %zero {grid = array<i64: 3, 1>}  ->  error: a grid of 3 by 1 does not divide the
                                                                      kernel's 2 warpgroups

Errors name the user's line. Later passes can then treat these ops like the ones that they make themselves.
"""

import dataclasses
from typing import Any

from mlir import ir

from tilec.errors import CompilationError, LayoutError
from tilec.ir.declare import Op, Trait
from tilec.ir.gpu_ops import (
    AnyMma,
    Copy,
    IsProducer,
    Pin,
    Ring,
    RingAcquire,
    RingBuffer,
    RingPublish,
    RingRelease,
    RingWait,
)
from tilec.ir.hardware import accessors, storage_of, tiling_of
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of, set_options
from tilec.ir.ops import Breakpoint
from tilec.ir.traverse import ops_in, producer, users, walk
from tilec.ir.types import bytes_of, element_name, is_buffer, is_tile, shape_of, shared_layout_of
from tilec.ir.verify import verify
from tilec.layout.registers import RegisterLayout, power_of_two_part
from tilec.layout.tiling import PTX_OPERANDS, WGMMA, wgmma_width
from tilec.options import Options
from tilec.passes.registry import tile_pass
from tilec.targets import WARP_SIZE, WARPGROUP_WARPS


@tile_pass
def check_schedule(module: ir.Module) -> None:
    """Check the explicit ops of a kernel, and keep the compiler from rearranging them."""
    kernel, options = kernel_of(module), options_of(module)
    for stop in walk(kernel, Breakpoint):
        message = "breakpoint() works only under TILEC_BACKEND=interp, and in a kernel without explicit control"
        raise CompilationError(message, source_location(stop))
    if not (ops := walk(kernel, Trait.EXPLICIT)):
        return
    try:
        verify(module)
    except CompilationError as error:
        escapes = "dominate" in error.message
        message = "a ring or a buffer cannot leave the loop or branch that made it" if escapes else error.message
        raise CompilationError(message, error.location) from None
    for op in ops:
        if isinstance(op, Ring):
            _check_ring(kernel, op)
            if op != (first := ops_in(kernel.body)[0]):  # So that no earlier buffer shares its bytes.
                op.move_before(first)
        elif isinstance(op, AnyMma):
            _check_mma(op, options)
        elif isinstance(op, Pin):
            _check_pin(op, options.num_warps * WARP_SIZE)
    if any(isinstance(op, Ring | IsProducer) for op in ops):
        asked: dict[str, Any] = {name: bool(getattr(options, name)) for name in ("persistent", "ping_pong", "overlap")}
        set_options(module, dataclasses.replace(options, **asked))


def _require(op: Op, holds: object, message: str) -> None:
    if not holds:
        raise CompilationError(message, source_location(op))


def _check_ring(kernel: Op, ring: Ring) -> None:
    _require(ring, ring.parent == kernel, "a ring must be made outside every loop and branch")
    kinds = set(map(type, users(ring.result)))
    for step in (RingAcquire, RingPublish, RingWait, RingRelease):
        _require(ring, step in kinds, f"this ring's {step.name.removeprefix('tile.ring_')}() is never called")
    for view in (user for user in users(ring.result) if isinstance(user, RingBuffer)):
        taken = producer(view.slot)
        assert taken is not None
        for user in accessors(view.result):
            is_fill = isinstance(user, Copy)
            _require(user, is_fill == isinstance(taken, RingAcquire), "fill what acquire() gave; read what wait() gave")
            if is_fill:  # The bytes that the slot's mbarrier expects are counted at compile time.
                publishes = [op for op in users(ring.result) if isinstance(op, RingPublish) and op.block == user.block]
                is_between = user.block == taken.block and any(map(user.is_before_in_block, publishes))
                _require(
                    user,
                    is_between,
                    "a fill goes between its acquire() and publish(), with no branch or loop of its own",
                )
    for fill in walk(kernel, Copy):
        _require(fill, isinstance(storage_of(fill.buffer), Ring), "only a ring's buffers can be filled from memory")


def _check_pin(pin: Pin, threads: int) -> None:
    try:
        count = RegisterLayout.parse(shape_of(pin.result), pin.layout).thread_count
    except LayoutError as error:
        raise CompilationError(f"cannot pin this: {error}", source_location(pin)) from None
    _require(pin, count == threads, f"this layout has {count} threads, and the kernel has {threads}")


def _check_mma(mma: AnyMma, options: Options) -> None:
    a, b, is_wgmma = mma.a, mma.b, mma.unit == WGMMA
    (m, k), n, (down, across) = shape_of(a), shape_of(b)[1], mma.grid
    name, units = ("warpgroups", options.num_warps / WARPGROUP_WARPS) if is_wgmma else ("warps", options.num_warps)
    _require(
        mma, units % (down * across) == 0, f"a grid of {down} by {across} does not divide the kernel's {units:g} {name}"
    )
    is_known = element_name(a) in PTX_OPERANDS and element_name(a) != ("f64" if is_wgmma else "")
    _require(
        mma,
        is_known and (is_wgmma or not element_name(a).startswith("f8")),
        f"this atom does not take {element_name(a)}",
    )
    _require(mma, is_buffer(a) or across == 1, "with `a` in registers, the grid must be one wide")
    if is_wgmma:
        share, step = n // across, 16 if bytes_of(a) == 1 else 8
        starts_on_panel = across == 1 or share % 64 == 0 or (share == power_of_two_part(share) and share >= 16)
        fits = n % across == 0 and share % step == 0 and wgmma_width(share) and starts_on_panel
        _require(mma, fits, f"no wgmma covers {n} columns in {across} shares")
        along_k = shared_layout_of(b).contiguous_axis == 0 and (is_tile(a) or shared_layout_of(a).contiguous_axis == 1)
        _require(
            mma, along_k or bytes_of(a) == 2, "unless they have 16 bits, a wgmma's operands must be contiguous along k"
        )
    rows, columns, depth = tiling_of(mma, options.num_warps * WARP_SIZE).atom.shape
    divides = m % (down * rows) == 0 and n % (across * columns) == 0 and k % depth == 0
    _require(mma, divides, f"{down} by {across} atoms of m{rows}n{columns}k{depth} do not tile m{m}n{n}k{k}")
