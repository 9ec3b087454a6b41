"""Elementwise code that is not made of tile operations: inline PTX, and functions of scalars."""

import functools
import re
from collections.abc import Callable
from typing import Any

from tilec.errors import CompilationError
from tilec.language.emitter import emitter, to_tensor
from tilec.language.shapes import cat, common_shape, reshape, stretch_all, take, with_shape
from tilec.language.values import Operand, constant_int, describe, element_type, sequence, tensor


def _pack(pack: Any, operands: list[tensor]) -> int:
    count = constant_int(pack, "pack")
    size = operands[0].numel if operands else count
    if count < 1 or (size % count and size > 1):
        raise CompilationError(f"pack must be positive and divide the tile's {size} elements, not {count}")
    return count


def _registers(element: Any, pack: int) -> int:
    return -(-pack // max(4 // int(element.itemsize), 1))


def _check_registers(asm: str, constraints: str, outputs: int, inputs: int) -> None:
    """LLVM ends the process on constraints that do not match the operands."""
    entries = [entry for entry in constraints.split(",") if not re.fullmatch(r"~\{\w+\}", entry)]
    for entry in entries:
        if not re.fullmatch(r"(=&?)?[bchrlfd]|[ni]|\d+", entry):
            raise CompilationError(
                f"{entry!r} is not a PTX constraint; use b, c, h, r, l, f, d or n, with = before a result"
            )
    if [entry.startswith("=") for entry in entries] != [True] * outputs + [False] * inputs:
        raise CompilationError(
            f"these operands need {outputs} result constraints and then {inputs} for the arguments, not {constraints!r}"
        )
    for number in re.findall(r"\$\{?(\d+)", asm.replace("$$", "")):
        if int(number) >= len(entries):
            raise CompilationError(f"the PTX uses ${number}, but there are only {len(entries)} constraints")


def inline_asm_elementwise(asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int) -> Any:
    """Runs PTX on `pack` elements at a time. Elements narrower than 32 bits share a register.

    Where each thread has that many, they are neighbours: along the axis on which an input was contiguous in memory, or
    else the last. The interpreter always takes the last.

    `constraints` is in LLVM's form, such as "=r,r". A tuple of types in `dtype` gives a tuple of results.
    """
    if not isinstance(asm, str) or not isinstance(constraints, str):
        raise CompilationError(f"asm and constraints must be strings, not {describe(asm)} and {describe(constraints)}")
    operands = stretch_all(*map(to_tensor, sequence(args)))
    elements, count = [element_type(each) for each in sequence(dtype)], _pack(pack, operands)
    if not elements:
        raise CompilationError("inline PTX needs at least one result; give it a dummy one")
    constraints = "".join(constraints.split())
    outputs, inputs = (
        sum(_registers(each, count) for each in group) for group in (elements, [x.dtype for x in operands])
    )
    _check_registers(asm, constraints, outputs, inputs)
    of_inputs = (x.dtype for x in operands for _ in range(_registers(x.dtype, count)))
    for entry, element in zip(constraints.split(",")[outputs:], of_inputs):
        if entry in ("n", "i") and not (element.is_int() and element.itemsize >= 4):
            raise CompilationError(f"the constraint {entry!r} takes a constant integer of 32 or 64 bits, not {element}")
    types = [(element, common_shape(*operands)) for element in elements]
    results = emitter().emit(
        "tile.inline_ptx", operands, types, text=asm, constraints=constraints, pack=count, pure=bool(is_pure)
    )
    return tuple(results) if isinstance(dtype, tuple) else results[0]


def map_elementwise(scalar_fn: Callable[..., Any], *args: Operand, pack: int = 1) -> Any:
    """Applies a function of scalars, which may branch but not loop or touch memory, to each element.

    With `pack`, it takes that many neighbours from each argument in turn, and returns as many for each result.
    """
    tiles = stretch_all(*map(to_tensor, args))
    if not tiles:
        raise CompilationError("tl.map_elementwise needs at least one tile")
    count = _pack(pack, tiles)
    if count == 1:
        results = emitter().map(scalar_fn, tiles)
    else:
        columns = [take(reshape(tile, -1, count), 1, range(i, i + 1)) for tile in tiles for i in range(count)]
        parts = emitter().map(scalar_fn, columns)
        if len(parts) % count:
            raise CompilationError(f"with pack={count}, the function must return a multiple of {count} values")
        rows = (
            functools.reduce(lambda a, b: cat(a, b, dim=1), parts[i : i + count]) for i in range(0, len(parts), count)
        )
        results = [with_shape(row, tiles[0].shape) for row in rows]
    return results[0] if len(results) == 1 else tuple(results)
