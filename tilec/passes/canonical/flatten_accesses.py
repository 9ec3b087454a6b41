"""Beside a dot, accesses matrices as the matrices that they are, so that they can be prefetched and moved by TMA.

    %x = tile.load %at, ... : tensor<1x128x64xf16>  ->  %0 = tile.reshape %at
    %a = tile.reshape %x : tensor<128x64xf16>           %a = tile.load %0, ... : tensor<128x64xf16>

A load that is only reshaped, permuted or sliced into matrices becomes a load for each, unless its vectors would get
shorter. A store of a reshaped matrix changes likewise. Tensor descriptors of rank 3 and more lead to both.
"""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Access, Atomic, Dot, Load, Permute, Reshape, Slice, Store
from tilec.ir.rewrite import erase, replace_uses, sweep
from tilec.ir.traverse import is_used, producer, users, walk
from tilec.ir.types import element_of, is_tile, shape_of, size_of, tile_type, total_bytes
from tilec.ir.upstream import Arithmetic
from tilec.passes.registry import tile_pass

Path: TypeAlias = list[Op]
"""Rearrangements and conversions, each of the one before."""


@tile_pass(needs=["split-batched-dots"])
def flatten_accesses(module: ir.Module) -> None:
    """Give the loads and stores of a kernel with dots the shapes of its matrices."""
    kernel = kernel_of(module)
    if not walk(kernel, Dot):
        return
    loads = {load: _paths_to_matrices(load.result) for load in walk(kernel, Load) if not load.volatile}
    loads = {load: paths for load, paths in loads.items() if paths and paths != [[]]}
    for load, paths in loads.items():
        _split(module, load, paths)
    writes = {op: path for op in walk(kernel, Store, Atomic) if (path := _path_from_matrix(op))}
    for op, path in writes.items():
        matrix = path[0].operands[0]
        with builder.before(op):
            pointer, mask = (builder.reshape(each, shape_of(matrix)) for each in (op.pointer, op.mask))
            if _keeps_vectors(module, op, [(pointer, mask)]):
                value = _converted(path, matrix)
                builder.like(op, [pointer, mask, value], [value.type] * len(op.results))
                erase(op)
    if loads or writes:
        sweep(kernel)


def _is_matrix(tile: ir.Value) -> bool:
    return len(shape_of(tile)) == 2 and min(shape_of(tile)) > 1


def _is_conversion(op: Op | None) -> bool:
    return isinstance(op, Arithmetic) and len(op.operands) == 1


def _paths_to_matrices(tile: ir.Value) -> list[Path]:
    """Through all of a tile's users. None at all, unless each way ends at a matrix."""

    def goes_on(op: Op) -> bool:
        return isinstance(op, Reshape | Slice) or (
            not _is_matrix(tile) and (isinstance(op, Permute) or _is_conversion(op))
        )

    ways = {op: _paths_to_matrices(op.result) if goes_on(op) else [] for op in users(tile)}
    if is_tile(tile) and ways and all(ways.values()):
        return [[op, *rest] for op, paths in ways.items() for rest in paths]
    return [[]] * _is_matrix(tile)


def _path_from_matrix(write: Store | Atomic) -> Path:
    path, op = list[Op](), producer(write.value)
    while op and _is_conversion(op):
        path, op = [op, *path], producer(op.operands[0])
    is_flat = isinstance(op, Reshape) and _is_matrix(op.source) and not _is_matrix(write.value)
    return [op, *path] if op and is_flat and not any(map(is_used, write.results)) else []


def _rearranged(path: Path, tile: ir.Value) -> ir.Value:
    for op in itertools.filterfalse(_is_conversion, path):
        tile = builder.like(op, [tile], [tile_type(shape_of(op.result), element_of(tile))]).result
    return tile


def _converted(path: Path, tile: ir.Value) -> ir.Value:
    for op in filter(_is_conversion, path):
        tile = builder.like(op, [tile], [tile_type(shape_of(tile), element_of(op.result))]).result
    return tile


def _split(module: ir.Module, load: Load, paths: list[Path]) -> None:
    # The parts would all be in shared memory at once, where they could otherwise pass through it in turn.
    if len(paths) > 1 and total_bytes(load.result) > options_of(module).shared_bytes // 4:
        remark(module, load, "load: rearranged in registers, as shared memory has no room for its matrices")
        return
    with builder.before(load):
        parts = [[_rearranged(path, operand) for operand in load.operands] for path in paths]
        if sum(size_of(part[0]) for part in parts) > size_of(load.result) or not _keeps_vectors(module, load, parts):
            remark(module, load, "load: rearranged in registers, as its matrices alone would be loaded less well")
            return
        for path, operands in zip(paths, parts, strict=True):
            part = builder.like(load, operands, [operands[-1].type]).result
            replace_uses(path[-1].result, _converted(path, part))


def _keeps_vectors(module: ir.Module, access: Access, parts: Sequence[Sequence[ir.Value]]) -> bool:
    facts = Contiguity(module)

    def longest(pointer: ir.Value, mask: ir.Value, *_: ir.Value) -> int:
        return max(facts.vector(pointer, mask, axis) for axis in range(len(shape_of(pointer))))

    return min(longest(*part) for part in parts) >= longest(access.pointer, access.mask)
