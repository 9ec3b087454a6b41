"""`tile[...]`: new axes, constant slices, and indices that are constant or a run-time scalar."""

from typing import Any

from tilec import dtypes
from tilec.errors import CompilationError
from tilec.language.arithmetic import where
from tilec.language.casts import convert
from tilec.language.shapes import gather, replaced, stretch, take, with_shape
from tilec.language.values import constant_int, describe, method, sequence, tensor


def _one_for_each_axis(x: tensor, key: Any) -> list[Any]:
    parts = list(sequence(key))
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    missing = len(x.shape) - sum(part is not None and part is not Ellipsis for part in parts)
    if len(ellipses) > 1:
        raise CompilationError("an index can have only one `...`")
    # Triton skips a `:` that has no axis, and kernels use that to give a scalar new axes, as in `scalar[:, None]`.
    for position in reversed(range(len(parts))):
        if missing < 0 and isinstance(parts[position], slice) and parts[position] == slice(None) and not ellipses:
            del parts[position]
            missing += 1
    if missing < 0:
        raise CompilationError(f"too many indices for {describe(x)}")
    at = ellipses[0] if ellipses else len(parts)
    return [*parts[:at], *[slice(None)] * missing, *parts[at + 1 :]]


def _sliced(x: tensor, axis: int, part: slice) -> tensor:
    bounds = [b if b is None else constant_int(b, "the bound of a slice") for b in (part.start, part.stop, part.step)]
    if bounds[2] == 0:
        raise CompilationError("the step of a slice cannot be zero")
    indices = range(x.shape[axis])[slice(*bounds)]
    if not indices:
        raise CompilationError(f"this slice of an axis of extent {x.shape[axis]} is empty")
    return take(x, axis, indices)


def _picked(x: tensor, axis: int, index: Any) -> tensor:
    extent = x.shape[axis]
    if isinstance(index, tensor) and index.known is None:
        if index.shape or not index.dtype.is_int() or index.dtype.is_bool():
            raise CompilationError(
                f"an index must be an integer scalar, not {describe(index)}; see tl.gather and tl.where"
            )
        index = convert(index, dtypes.int32)
        return gather(x, stretch(where(index < 0, index + extent, index), replaced(x.shape, axis, 1)), axis)
    number = constant_int(index, "an index")
    if not -extent <= number < extent:
        raise CompilationError(f"index {number} is out of range for an axis of extent {extent}")
    return take(x, axis, range(number % extent, number % extent + 1))


@method
def __getitem__(x: tensor, key: Any) -> tensor:
    shape: list[int] = []
    axis = 0
    for part in _one_for_each_axis(x, key):
        if part is None:
            shape.append(1)
            continue
        if isinstance(part, slice):
            x = _sliced(x, axis, part)
            shape.append(x.shape[axis])
        else:
            x = _picked(x, axis, part)
        axis += 1
    return with_shape(x, tuple(shape))
