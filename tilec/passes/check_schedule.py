"""Refuses, at the user's line, what a kernel asks of `tilec.language.hopper` that the hardware cannot do.

The later passes may then take explicit ops for their own.
"""

import dataclasses
from typing import Any

from mlir import ir

from tilec.errors import CompilationError, LayoutError
from tilec.ir.declare import attribute
from tilec.ir.hardware import EXPLICIT_OPS, accessors, is_wgmma, storage_of, tiling_of
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of, set_options
from tilec.ir.traverse import body_of, ops_in, producer, users, walk
from tilec.ir.types import bytes_of, element_name, is_buffer, is_tile, shape_of, shared_layout_of
from tilec.ir.verify import verify
from tilec.layout.registers import RegisterLayout, power_of_two_part
from tilec.layout.tiling import PTX_OPERANDS, wgmma_width
from tilec.options import Options
from tilec.passes.registry import tile_pass
from tilec.target import WARP_SIZE, WARPGROUP_WARPS


@tile_pass
def check_schedule(module: ir.Module) -> None:
    """Check the explicit ops of a kernel, and keep the compiler from rearranging them."""
    kernel, options = kernel_of(module), options_of(module)
    if not (ops := walk(kernel, *EXPLICIT_OPS)):
        return
    try:
        verify(module)
    except CompilationError as error:
        is_stray = "dominate" in error.message
        message = "a ring or a buffer cannot leave the loop or branch that made it" if is_stray else error.message
        raise CompilationError(message, error.location) from None
    for op in ops:
        if op.name == "tile.ring":
            _check_ring(kernel, op)
            if op != (first := ops_in(body_of(kernel))[0]):  # Its bytes must have no earlier owner.
                op.move_before(first)
        elif op.name == "tile.mma":
            _check_mma(op, options)
        elif op.name == "tile.pin":
            _check_pin(op, options.num_warps * WARP_SIZE)
    if any(op.name in ("tile.ring", "tile.is_producer") for op in ops):
        asked: dict[str, Any] = {name: bool(getattr(options, name)) for name in ("persistent", "ping_pong", "overlap")}
        set_options(module, dataclasses.replace(options, **asked))


def _require(op: ir.Operation, holds: object, message: str) -> None:
    if not holds:
        raise CompilationError(message, source_location(op))


def _check_ring(kernel: ir.Operation, ring: ir.Operation) -> None:
    _require(ring, ring.parent == kernel, "a ring must be made outside every loop and branch")
    names = {user.name for user in users(ring.result)}
    for step in ("acquire", "publish", "wait", "release"):
        _require(ring, f"tile.ring_{step}" in names, f"this ring's {step}() is never called")
    for view in (user for user in users(ring.result) if user.name == "tile.ring_buffer"):
        taken = producer(view.operands[1])
        assert taken is not None
        for user in accessors(view.result):
            is_fill = user.name == "tile.copy"
            _require(
                user, is_fill == (taken.name == "tile.ring_acquire"), "fill what acquire() gave; read what wait() gave"
            )
            if is_fill:  # The bytes that an mbarrier expects are counted as the code is made.
                publishes = [
                    op for op in users(ring.result) if op.name == "tile.ring_publish" and op.block == user.block
                ]
                is_between = user.block == taken.block and any(map(user.is_before_in_block, publishes))
                _require(
                    user,
                    is_between,
                    "a fill goes between its acquire() and publish(), with no branch or loop of its own",
                )
    for fill in walk(kernel, "tile.copy"):
        _require(
            fill, storage_of(fill.operands[3]).name == "tile.ring", "only a ring's buffers can be filled from memory"
        )


def _check_pin(pin: ir.Operation, threads: int) -> None:
    try:
        count = RegisterLayout.parse(shape_of(pin.result), attribute(pin, "layout")).thread_count
    except LayoutError as error:
        raise CompilationError(f"cannot pin this: {error}", source_location(pin)) from None
    _require(pin, count == threads, f"this layout has {count} threads, and the kernel has {threads}")


def _check_mma(mma: ir.Operation, options: Options) -> None:
    a, b, _ = mma.operands
    (m, k), n, (down, across) = shape_of(a), shape_of(b)[1], attribute(mma, "grid")
    name, units = ("warpgroups", options.num_warps / WARPGROUP_WARPS) if is_wgmma(mma) else ("warps", options.num_warps)
    _require(
        mma, units % (down * across) == 0, f"a grid of {down} by {across} does not divide the kernel's {units:g} {name}"
    )
    is_known = element_name(a) in PTX_OPERANDS and element_name(a) != ("f64" if is_wgmma(mma) else "")
    _require(
        mma,
        is_known and (is_wgmma(mma) or not element_name(a).startswith("f8")),
        f"this atom does not take {element_name(a)}",
    )
    _require(mma, is_buffer(a) or across == 1, "with `a` in registers, the grid must be one wide")
    if is_wgmma(mma):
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
