"""The launches that compute a recipe, worked out once for a schedule and a set of shapes and strides."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilec import cdiv, next_power_of_2
from tilec.inductor import kernels
from tilec.inductor.epilogue import epilogue_of
from tilec.inductor.recipe import Product, Recipe, Schedule
from tilec.inductor.shapes import axes_of_input, shape_of
from tilec.ops.kernels.leading_axes import flatten
from tilec.ops.launch import Launch
from tilec.runtime.gemm_model import Tiling
from tilec.target import WARP_SIZE

Call = tuple[Launch, tuple[Any, ...]]
"""A launch, and its tensors."""

_FINISH_ELEMENTS, _FINISH_COLUMNS = 1024, 256
_ALIGNED_STRIDE = 16
_PIECE_VALUES, _WAITING_PIECES = 32, 4
"""Of a piece in one thread; and how many pieces of inputs fit in its registers beside the product."""
_swap = operator.itemgetter(0, 2, 1)


class Plan:
    def __init__(self, recipe: Recipe, schedule: Schedule, tensors: Sequence[Any]) -> None:
        product, (block_m, block_n, block_k, warps, stages, splits) = recipe.product, schedule.tiling
        self._recipe, self._shape = recipe, shape_of(product, tensors)
        self._dtypes = [getattr(torch, recipe.steps[step].dtype) for step in recipe.outputs]
        matrices, M, N = (1, *self._shape)[-3:]
        K = tensors[product.a].shape[-1]
        self._is_empty = 0 in self._shape

        # From here on the names are the kernel's, whose A is the graph's Bᵀ under a swap.
        sides = [
            (product.a, product.a_scales, product.a_block, _operand_strides(tensors[product.a], -2, -1), M),
            (product.b, product.b_scales, product.b_block, _operand_strides(tensors[product.b], -1, -2), N),
        ]
        is_grouped = product.offsets is not None or len(self._shape) == 3
        scale_strides = [
            None if side[1] is None else _scale_strides(product, tensors[side[1]], is_grouped, outer, side[4])
            for side, outer in zip(sides, (0, 1))
        ]
        epilogue, (input_strides, output_strides) = epilogue_of(recipe), _epilogue_strides(recipe, tensors)
        self._finish = None
        if splits > 1:
            self._partial_shape = (matrices * splits, M, N)
            self._finish = finishing_launch(recipe, tensors, splits)
            epilogue, input_strides, output_strides = kernels.unchanged, (), (M * N, N, 1)
        if schedule.is_swapped:
            sides, scale_strides = sides[::-1], scale_strides[::-1]
            input_strides, output_strides = tuple(map(_swap, input_strides)), _swap(output_strides)
        (a, a_scales, a_block, a_strides, M), (b, b_scales, b_block, b_strides, N) = sides
        self._operands = a, b, a_scales, b_scales

        down, across = cdiv(M, block_m), cdiv(N, block_n)
        grouping = "rows" if product.grouping == "columns" else product.grouping
        self._find_spans = None
        if product.offsets is not None:
            (groups,), (stride,) = tensors[product.offsets].shape, tensors[product.offsets].stride()
            count, extent, tile = (down + groups, M, block_m) if grouping == "rows" else (groups, K, 0)
            constants = {"GROUPS": next_power_of_2(groups + 1), "TILE": tile, "num_warps": 1}
            self._find_spans = Launch(kernels.find_spans, (count,), (stride, groups, extent), constants)
            down = count if grouping == "rows" else down
        sizes = M, N, K, down, splits, cdiv(K, splits * block_k) * block_k, 1.0 if product.promotes else None
        self._multiply = Launch(
            kernels.multiply,
            (matrices * splits * down * across,),
            (a_strides, b_strides, *scale_strides, input_strides, output_strides, *sizes),
            {"epilogue": epilogue, "GROUPING": grouping, "BATCHED": matrices * splits > 1}
            | {"A_BLOCK": a_block, "B_BLOCK": b_block, "BM": block_m, "BN": block_n, "BK": block_k}
            | _pieces(schedule.tiling, input_strides)
            | {"num_warps": warps, "num_stages": stages, "multicast": None if min(down, across) > 1 else False}
            # With a K that is not a constant, a third accumulator spills.
            | {"overlap": False if a_block or product.promotes else None},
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
        spans = None
        if self._find_spans:
            spans = tensors[0].new_empty((self._find_spans.grid[0], 3), dtype=torch.int32)
            yield self._find_spans, (tensors[self._recipe.product.offsets or 0], spans)
        operands = [None if place is None else tensors[place] for place in self._operands]
        of_epilogue = inputs_of(self._recipe, tensors), tuple(outputs)
        if self._finish:
            partial = tensors[0].new_empty(self._partial_shape, dtype=torch.float32)
            yield self._multiply, (*operands, spans, (), (partial,))
            yield self._finish, (partial, *of_epilogue)
        else:
            yield self._multiply, (*operands, spans, *of_epilogue)


def finishing_launch(recipe: Recipe, tensors: Sequence[Any], splits: int) -> Launch:
    """The epilogue as a kernel of its own. It takes a dense product, or its parts; the inputs and the outputs."""
    matrices, M, N = (1, *shape_of(recipe.product, tensors))[-3:]
    columns = min(next_power_of_2(max(N, 1)), _FINISH_COLUMNS)
    rows = _FINISH_ELEMENTS // columns
    return Launch(
        kernels.finish,
        (matrices * cdiv(M, rows) * cdiv(N, columns),),
        (*_epilogue_strides(recipe, tensors), M, N),
        {"epilogue": epilogue_of(recipe), "SPLITS": splits, "BM": rows, "BN": columns},
    )


def inputs_of(recipe: Recipe, tensors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([tensors[spec.tensor] for spec in recipe.inputs])


def _epilogue_strides(recipe: Recipe, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Of each input, and of all outputs, for the matrix, the row and the column."""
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


def _operand_strides(matrix: Any, outer_axis: int, depth_axis: int) -> tuple[int, int, int]:
    outer, depth = matrix.stride(outer_axis), matrix.stride(depth_axis)
    if matrix.shape[outer_axis] == 1:  # Its stride means nothing, so it gets one that suits TMA.
        outer = _ALIGNED_STRIDE if depth == 1 else 1
    return matrix.stride(0) if matrix.dim() == 3 else 0, outer, depth


def _scale_strides(
    product: Product, scales: Any, is_grouped: bool, outer_axis: int, extent: int
) -> tuple[int, int | None, int]:
    """For the matrix, the row or column, and the step of K. `outer_axis` is 0 for A's scales, and 1 for B's."""
    if product.a_block:
        return 0, scales.stride(outer_axis), scales.stride(1 - outer_axis)
    if product.grouping == "depth":
        return extent * scales.stride(0), scales.stride(0), 0
    if is_grouped:
        return scales.stride(0) if scales.dim() == 2 else 0, scales.stride(-1), 0
    return 0, None if scales.numel() == 1 else scales.stride(outer_axis), 0
