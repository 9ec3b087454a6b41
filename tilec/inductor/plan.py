"""The launches that compute a recipe, worked out once for a schedule and a set of shapes and strides."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilec import cdiv, next_power_of_2
from tilec.inductor import kernels
from tilec.inductor.epilogue import epilogue_of
from tilec.inductor.recipe import Recipe, Schedule
from tilec.inductor.shapes import axes_of_input, shape_of
from tilec.ops.kernels.leading_axes import flatten
from tilec.ops.launch import Launch

Call = tuple[Launch, tuple[Any, ...]]
"""A launch, and its tensors."""

_FINISH_ELEMENTS, _FINISH_COLUMNS = 1024, 256
_ALIGNED_STRIDE = 16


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
        scale_strides = [
            None if side[1] is None else _scale_strides(recipe, tensors[side[1]], outer, side[4])
            for side, outer in zip(sides, (0, 1))
        ]
        epilogue, strides = epilogue_of(recipe), epilogue_strides(recipe, tensors)
        self._finish = None
        if splits > 1:
            self._partial_shape = (matrices * splits, M, N)
            self._finish = finishing_launch(recipe, tensors, splits)
            epilogue, strides = kernels.keep_partial, ((M * N, N, 1),)
        if schedule.is_swapped:
            sides, scale_strides = sides[::-1], scale_strides[::-1]
            strides = tuple((matrix, column, row) for matrix, row, column in strides)
        (a, a_scales, a_block, a_strides, M), (b, b_scales, b_block, b_strides, N) = sides
        self._operands = a, b, a_scales, b_scales

        down, across = cdiv(M, block_m), cdiv(N, block_n)
        grouping = "rows" if product.grouping == "columns" else product.grouping
        self._find_spans = None
        if product.offsets is not None:
            (groups,), (stride,) = tensors[product.offsets].shape, tensors[product.offsets].stride()
            count, extent, tile = (down + groups - 1, M, block_m) if grouping == "rows" else (groups, K, 0)
            constants = {"GROUPS": next_power_of_2(groups), "TILE": tile, "num_warps": 1}
            self._find_spans = Launch(kernels.find_spans, (count,), (stride, groups, extent), constants)
            down = count if grouping == "rows" else down
        sizes = M, N, K, down, splits, cdiv(K, splits * block_k) * block_k, 1.0 if product.promotes else None
        self._multiply = Launch(
            kernels.multiply,
            (matrices * splits * down * across,),
            (a_strides, b_strides, *scale_strides, strides, *sizes),
            {"epilogue": epilogue, "GROUPING": grouping, "BATCHED": matrices * splits > 1}
            | {"A_BLOCK": a_block, "B_BLOCK": b_block, "BM": block_m, "BN": block_n, "BK": block_k}
            | {"num_warps": warps, "num_stages": stages, "multicast": None if min(down, across) > 1 else False},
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
        of_epilogue = epilogue_tensors(self._recipe, tensors, outputs)
        if self._finish:
            partial = tensors[0].new_empty(self._partial_shape, dtype=torch.float32)
            yield self._multiply, (*operands, spans, (partial,))
            yield self._finish, (partial, of_epilogue)
        else:
            yield self._multiply, (*operands, spans, of_epilogue)


def finishing_launch(recipe: Recipe, tensors: Sequence[Any], splits: int) -> Launch:
    """The epilogue as a kernel of its own. It takes a dense product, or its parts, and `epilogue_tensors`."""
    matrices, M, N = (1, *shape_of(recipe.product, tensors))[-3:]
    columns = min(next_power_of_2(max(N, 1)), _FINISH_COLUMNS)
    rows = _FINISH_ELEMENTS // columns
    return Launch(
        kernels.finish,
        (matrices * cdiv(M, rows) * cdiv(N, columns),),
        (epilogue_strides(recipe, tensors), M, N),
        {"epilogue": epilogue_of(recipe), "SPLITS": splits, "BM": rows, "BN": columns},
    )


def epilogue_tensors(recipe: Recipe, tensors: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
    return (*[tensors[spec.tensor] for spec in recipe.inputs], *outputs)


def epilogue_strides(recipe: Recipe, tensors: Sequence[Any]) -> tuple[Any, ...]:
    """Of each input as `read` takes them, and of each output as `write` does."""
    shape = shape_of(recipe.product, tensors)
    inputs = [
        tuple(flatten(*axes) if any(axes[1]) else None for axes in axes_of_input(spec, tensors[spec.tensor], shape))
        for spec in recipe.inputs
    ]
    M, N = shape[-2:]
    return (*inputs, *[(M * N if len(shape) == 3 else 0, N, 1)] * len(recipe.outputs))


def _operand_strides(matrix: Any, outer_axis: int, depth_axis: int) -> tuple[int, int, int]:
    outer, depth = matrix.stride(outer_axis), matrix.stride(depth_axis)
    if matrix.shape[outer_axis] == 1:  # Its stride means nothing, so it gets one that suits TMA.
        outer = _ALIGNED_STRIDE if depth == 1 else 1
    return matrix.stride(0) if matrix.dim() == 3 else 0, outer, depth


def _scale_strides(recipe: Recipe, scales: Any, outer_axis: int, extent: int) -> tuple[int, int | None, int]:
    """For the matrix, the row or column, and the step of K. `outer_axis` is 0 for A's scales, and 1 for B's."""
    product = recipe.product
    if product.a_block:
        return 0, scales.stride(outer_axis), scales.stride(1 - outer_axis)
    if product.grouping == "depth":
        return extent * scales.stride(0), scales.stride(0), 0
    if recipe.aten.operator.startswith("_scaled_grouped"):
        return scales.stride(0) if scales.dim() == 2 else 0, scales.stride(-1), 0
    return 0, None if scales.numel() == 1 else scales.stride(outer_axis), 0
