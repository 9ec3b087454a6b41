"""The launches that compute a recipe, worked out once for a schedule and a set of shapes and strides."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilec import cdiv, next_power_of_2
from tilec.inductor import kernels
from tilec.inductor.epilogue import epilogue_of
from tilec.inductor.recipe import Product, Recipe, Schedule
from tilec.inductor.shapes import axes_of_input, shape_of
from tilec.ops.kernels.leading_axes import flatten
from tilec.ops.launch import Launch
from tilec.targets import WARP_SIZE
from tilec.tuning.cost import Tiling

Call = tuple[Launch, tuple[Any, ...]]
"""A launch, and its tensors."""

_FINISH_ELEMENTS, _FINISH_COLUMNS = 1024, 256
_ALIGNED_STRIDE = 16
_PIECE_VALUES, _WAITING_PIECES = 32, 4
"""An epilogue goes through a tile in pieces: a thread's values in each, and how many fit beside the product."""
_swap = operator.itemgetter(0, 2, 1)


class _Side(NamedTuple):
    """An operand and its scales, as places among the tensors. Strides are for the matrix, the outer axis and K."""

    data: int
    scales: int | None
    block: int
    extent: int
    strides: tuple[int, int, int]
    scale_strides: tuple[int, int | None, int] | None


class Plan:
    def __init__(self, recipe: Recipe, schedule: Schedule, tensors: Sequence[Any]) -> None:
        product, (block_m, block_n, block_k, warps, stages, splits) = recipe.product, schedule.tiling
        self._recipe, self._shape = recipe, shape_of(product, tensors)
        self._dtypes = [getattr(torch, recipe.steps[step].dtype) for step in recipe.outputs]
        self._is_empty = 0 in self._shape
        (matrices, M, N), K = (1, *self._shape)[-3:], tensors[product.a].shape[-1]

        epilogue, (input_strides, output_strides) = epilogue_of(recipe), _epilogue_strides(recipe, tensors)
        self._finish, self._partial_shape = None, (matrices * splits, M, N)
        if splits > 1:
            self._finish = finishing_launch(recipe, tensors, splits)
            epilogue, input_strides, output_strides = kernels.unchanged, (), (M * N, N, 1)

        a, b = _side(product, tensors, is_left=True), _side(product, tensors, is_left=False)
        if schedule.is_swapped:
            a, b, input_strides, output_strides = b, a, tuple(map(_swap, input_strides)), _swap(output_strides)
        self._operands = a.data, b.data, a.scales, b.scales

        down, across = cdiv(a.extent, block_m), cdiv(b.extent, block_n)
        grouping = "rows" if product.grouping == "columns" else product.grouping  # Columns are always swapped.
        self._find_spans = None
        if product.offsets is not None:
            offsets = tensors[product.offsets]
            down += len(offsets) * (grouping == "rows")  # Each group may end within a tile.
            count, extent, tile = (down, a.extent, block_m) if grouping == "rows" else (len(offsets), K, 0)
            constants = {"GROUPS": next_power_of_2(len(offsets) + 1), "TILE": tile, "num_warps": 1}
            self._find_spans = Launch(
                kernels.find_spans, (count,), (*offsets.stride(), len(offsets), extent), constants
            )

        strides = a.strides, b.strides, a.scale_strides, b.scale_strides, input_strides, output_strides
        grid, sizes = (matrices * splits * down * across,), (a.extent, b.extent, K)
        common = {"epilogue": epilogue, "BATCHED": matrices * splits > 1, "BM": block_m, "BN": block_n, "BK": block_k}
        common |= {"num_warps": warps, "num_stages": stages, "launch_pdl": True}
        self._takes_spans = not schedule.is_vectors
        if schedule.is_vectors:
            self._multiply = Launch(kernels.multiply_vectors, grid, (*strides, *sizes), common)
            return
        self._multiply = Launch(
            kernels.multiply,
            grid,
            (*strides, *sizes, down, splits, cdiv(K, splits * block_k) * block_k, 1.0 if product.promotes else None),
            common
            | {"GROUPING": grouping, "A_BLOCK": a.block, "B_BLOCK": b.block}
            | _pieces(schedule.tiling, input_strides)
            | {"multicast": None if min(down, across) > 1 else False}
            # With a K that is not a constant, a third accumulator spills.
            | {"overlap": False if a.block or product.promotes else None},
        )

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        outputs = self.allocate(tensors)
        for launch, arguments in self.calls(tensors, outputs):
            launch(*arguments)
        return outputs

    def allocate(self, tensors: Sequence[Any]) -> list[Any]:
        return [tensors[0].new_empty(self._shape, dtype=dtype) for dtype in self._dtypes]

    def calls(self, tensors: Sequence[Any], outputs: Sequence[Any]) -> Iterator[Call]:
        if self._is_empty:
            return
        operands = [None if place is None else tensors[place] for place in self._operands]
        if self._find_spans:
            spans = tensors[0].new_empty((self._find_spans.grid[0], 3), dtype=torch.int32)
            yield self._find_spans, (tensors[self._recipe.product.offsets or 0], spans)
            operands.append(spans)
        elif self._takes_spans:
            operands.append(None)
        of_epilogue = inputs_of(self._recipe, tensors), tuple(outputs)
        if self._finish:
            partial = tensors[0].new_empty(self._partial_shape, dtype=torch.float32)
            yield self._multiply, (*operands, (), (partial,))
            yield self._finish, (partial, *of_epilogue)
        else:
            yield self._multiply, (*operands, *of_epilogue)


def finishing_launch(recipe: Recipe, tensors: Sequence[Any], splits: int) -> Launch:
    """The epilogue as a kernel of its own. It takes a dense product, or its parts; the inputs and the outputs."""
    matrices, M, N = (1, *shape_of(recipe.product, tensors))[-3:]
    columns = min(next_power_of_2(max(N, 1)), _FINISH_COLUMNS)
    rows = _FINISH_ELEMENTS // columns
    return Launch(
        kernels.finish,
        (matrices * cdiv(M, rows) * cdiv(N, columns),),
        (*_epilogue_strides(recipe, tensors), M, N),
        {"epilogue": epilogue_of(recipe), "SPLITS": splits, "BM": rows, "BN": columns, "launch_pdl": True},
    )


def inputs_of(recipe: Recipe, tensors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([tensors[spec.tensor] for spec in recipe.inputs])


def _epilogue_strides(recipe: Recipe, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """The strides of each input, and of all outputs, for the matrix, the row and the column."""
    shape = shape_of(recipe.product, tensors)
    of_inputs = tuple(
        tuple(flatten(*axes) if any(axes[1]) else None for axes in axes_of_input(spec, tensors[spec.tensor], shape))
        for spec in recipe.inputs
    )
    M, N = shape[-2:]
    return of_inputs, (M * N if len(shape) == 3 else 0, N, 1)


def _pieces(tiling: Tiling, input_strides: Sequence[Any]) -> dict[str, int]:
    """How the epilogue goes through a tile. One that only adds a bias or the like takes it whole."""
    reads_tiles = any(None not in strides[1:] for strides in input_strides)
    wide_inputs = max(sum(strides[2] is not None for strides in input_strides), 1)
    width = _PIECE_VALUES * tiling.warps * WARP_SIZE // tiling.block_m
    piece = min(width, tiling.block_n) if reads_tiles else tiling.block_n
    return {"PIECE": piece, "AHEAD": max(_WAITING_PIECES // wide_inputs - 1, 1)}


def _side(product: Product, tensors: Sequence[Any], is_left: bool) -> _Side:
    data, scales, block = (
        (product.a, product.a_scales, product.a_block) if is_left else (product.b, product.b_scales, product.b_block)
    )
    matrix, axes = tensors[data], (-2, -1) if is_left else (-1, -2)
    extent, (outer, depth) = matrix.shape[axes[0]], map(matrix.stride, axes)
    if extent == 1:  # Its stride means nothing, so it gets one that suits TMA.
        outer = _ALIGNED_STRIDE if depth == 1 else 1
    strides = matrix.stride(0) if matrix.dim() == 3 else 0, outer, depth
    of_scales = None if scales is None else _scale_strides(product, tensors[scales], matrix, axes)
    return _Side(data, scales, block, extent, strides, of_scales)


def _scale_strides(product: Product, scales: Any, matrix: Any, axes: tuple[int, int]) -> tuple[int, int | None, int]:
    """`axes` are the matrix's outer one and its K. None stands for one scale that serves every row."""
    if product.a_block:
        return 0, scales.stride(axes[0]), scales.stride(axes[1])
    if product.grouping == "depth":
        return matrix.shape[axes[0]] * scales.stride(0), scales.stride(0), 0
    if matrix.dim() == 3:
        return scales.stride(0), scales.stride(1), 0
    if product.grouping:
        return 0, scales.stride(0), 0
    return 0, None if scales.numel() == 1 else scales.stride(axes[0]), 0
