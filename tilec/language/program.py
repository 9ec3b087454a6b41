"""A program's place in the grid, and the promises that it may make to the compiler."""

from typing import Any

from tilec import dtypes
from tilec.errors import CompilationError
from tilec.language.arithmetic import minimum
from tilec.language.casts import truth
from tilec.language.emitter import emit, emitter
from tilec.language.values import Operand, constant_int, describe, sequence, tensor


def _grid_axis(axis: int) -> int:
    number = constant_int(axis, "the axis")
    if number not in (0, 1, 2):
        raise CompilationError(f"the grid's axis must be 0, 1 or 2, not {number}")
    return number


def program_id(axis: int) -> tensor:
    """This program's index along axis 0, 1 or 2 of the grid, as int32."""
    return emit("tile.program_id", [], dtypes.int32, (), axis=_grid_axis(axis))


def num_programs(axis: int) -> tensor:
    """The grid's extent along axis 0, 1 or 2, as int32."""
    return emit("tile.num_programs", [], dtypes.int32, (), axis=_grid_axis(axis))


def swizzle2d(i: Operand, j: Operand, size_i: Operand, size_j: Operand, size_g: Operand) -> tuple[Any, Any]:
    """Renumbers a row-major grid so that it runs down the columns of each band of `size_g` rows."""
    position, band_size = i * size_j + j, size_g * size_j
    top, within = position // band_size * size_g, position % band_size
    height = minimum(size_i - top, size_g)
    return top + within % height, within // height


def debug_barrier() -> None:
    """Waits for all the threads of this program."""
    emitter().emit("tile.barrier", [], [])


def _promise(kind: str, x: Operand, values: Any) -> Any:
    numbers = tuple(constant_int(value, "a hint") for value in sequence(values))
    if isinstance(x, int | float):
        return x
    if not isinstance(x, tensor) or len(numbers) != max(len(x.shape), 1) or min(numbers) < 1:
        raise CompilationError(f"a hint needs one positive value for each axis of {describe(x)}, not {list(numbers)}")
    if x.known is None and not x.dtype.is_floating():
        return emit("tile.hint", [x], kind=kind, values=numbers)
    return x


def multiple_of(input: Operand, values: Any) -> Any:
    """Promises that, along each axis, each consecutive run starts at a multiple of `values`; bytes for pointers."""
    return _promise("multiple_of", input, values)


def max_contiguous(input: Operand, values: Any) -> Any:
    """Promises that, along each axis, each aligned group of `values` elements counts up by one."""
    return _promise("contiguous", input, values)


def max_constancy(input: Operand, values: Any) -> Any:
    """Promises that, along each axis, each aligned group of `values` elements is equal."""
    return _promise("constant", input, values)


HINTS = (multiple_of, max_contiguous, max_constancy)


def assume(cond: Operand) -> None:
    """Promises that a condition holds. It is checked under `debug=True`, and otherwise has no effect."""
    holds = truth(cond)
    if emitter().options.debug:
        emitter().emit("tile.assert", [holds], [], message="an assumption does not hold")
