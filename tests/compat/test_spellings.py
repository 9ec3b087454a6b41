"""Rarer ways in which kernels written for Triton ask about types and tuples."""

from typing import NamedTuple

import numpy as np

import tilec
import tilec.language as tl
from tilec.compat.imports import _load


class Pair(NamedTuple):
    first: object
    second: object


def test_cdiv_as_a_method():
    @tilec.jit
    def kernel(out, n):
        i = tl.arange(0, 4)
        tl.store(out + i, (i + n).cdiv(2) + n.cdiv(4) + tilec.cdiv(n, 5))

    kernel[(1,)](out := np.zeros(4, np.int32), 5)
    assert out.tolist() == [6, 6, 7, 7]


def padded(shape):
    shape = [1] + shape[:1] + [1]  # noqa: RUF005
    return shape + [1]  # noqa: RUF005


def is_row(shape, tile):
    return shape == [4] and (tile.shape + [1]) * 2 == [4, 1, 4, 1] and shape != [5] and shape.values == [4]  # noqa: RUF005


def test_a_plain_function_may_treat_a_tuple_as_a_list():
    @tilec.jit
    def kernel(out):
        i = tl.arange(0, 4)
        tl.static_assert(is_row([4], i) and padded(i.shape) == (1, 4, 1, 1))
        tl.store(out + i, i.reshape(padded([4])).ravel())

    kernel[(1,)](out := np.zeros(4, np.int32))
    assert out.tolist() == [0, 1, 2, 3]


def test_the_types_of_tiles_and_tuples():
    @tilec.jit
    def kernel(out):
        i = tl.arange(0, 4)
        tl.static_assert(isinstance(i.type, tl.dtype) and i.type.is_block() and i.type.scalar.is_int())
        tl.static_assert(not (i.type.is_int() or i.type.is_int32() or (out + i).type.is_ptr()))
        tl.static_assert(Pair(i, 1).type.fields == ("first", "second") and (i, 1).type.fields is None)
        window = tl.make_tensor_descriptor(out, [4], [1], [4])
        tl.static_assert(isinstance(window, tl.core.tensor_descriptor_base))
        window.store([0], (i, i + 1).values[1] + i.shape.values[0])

    kernel[(1,)](out := np.zeros(4, np.int32))
    assert out.tolist() == [5, 6, 7, 8]


def test_a_block_pointer_points_to_its_block_and_to_its_element(backend):
    @tilec.jit
    def kernel(out):
        block = tl.make_block_ptr(out, (4,), (1,), (0,), (4,), (0,))
        pointed = block.type.element_ty
        tl.static_assert(pointed == tl.float16 and pointed.element_ty == tl.float16)
        tl.store(block, tl.full(pointed.shape, 2, pointed.element_ty) + tl.arange(0, 4).to(pointed))

    kernel[(1,)](out := np.zeros(4, np.float16))
    assert out.tolist() == [2, 3, 4, 5]


def test_inner_modules():
    assert _load("triton.language.extra.cuda.gdc").gdc_wait is tl.extra.cuda.gdc_wait
    assert _load("triton.language.extra.cuda.utils").smid is tl.extra.cuda.smid
