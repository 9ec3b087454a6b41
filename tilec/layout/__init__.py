"""CuTe's layout algebra, and the tensor-core and copy instructions described with it."""

from tilec.layout.algebra import (
    blocked_product,
    coalesce,
    complement,
    composition,
    filter_zeros,
    flat_divide,
    flat_product,
    left_inverse,
    logical_divide,
    logical_product,
    raked_product,
    right_inverse,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)
from tilec.layout.atoms import CopyAtom, MmaAtom, cp_async_atom, ldmatrix_atom, mma_sync_atom, stmatrix_atom, wgmma_atom
from tilec.layout.banks import bank_conflicts
from tilec.layout.core import Layout
from tilec.layout.drawing import draw
from tilec.layout.swizzle import Swizzle, SwizzledLayout
from tilec.layout.tiled import TiledCopy, TiledMma

__all__ = [
    "CopyAtom",
    "Layout",
    "MmaAtom",
    "Swizzle",
    "SwizzledLayout",
    "TiledCopy",
    "TiledMma",
    "bank_conflicts",
    "blocked_product",
    "coalesce",
    "complement",
    "composition",
    "cp_async_atom",
    "draw",
    "filter_zeros",
    "flat_divide",
    "flat_product",
    "ldmatrix_atom",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "mma_sync_atom",
    "raked_product",
    "right_inverse",
    "stmatrix_atom",
    "tiled_divide",
    "tiled_product",
    "wgmma_atom",
    "zipped_divide",
    "zipped_product",
]
