"""Tensor-core and copy instructions as data: their PTX names, and which thread holds which element."""

from dataclasses import dataclass
from functools import cache

from tilec.errors import LayoutError
from tilec.layout.core import Layout


@dataclass(frozen=True)
class MmaAtom:
    """One instruction that computes `C += A @ B.T`, for A of (m, k), B of (n, k) and C of (m, n).

    An operand's layout maps (thread, value) to the column-major index in its tile. Values come in PTX's
    element order (a0, a1, ...). An operand that can only be read from shared memory has no layout.
    """

    instruction: str
    threads: int
    shape: tuple[int, int, int]
    a: Layout | None
    b: Layout | None
    c: Layout


@dataclass(frozen=True)
class CopyAtom:
    """One instruction that moves elements. Both layouts map (thread, value) to one numbering of those elements."""

    instruction: str
    threads: int
    source: Layout
    destination: Layout
    element_bytes: int = 2
    from_registers: bool = False


# By element type: how many elements one register holds, and the accumulator's type.
_ELEMENTS = {
    "f16": (2, "f32"),
    "bf16": (2, "f32"),
    "tf32": (1, "f32"),
    "s8": (4, "s32"),
    "e4m3": (4, "f32"),
    "e5m2": (4, "f32"),
    "f64": (1, "f64"),
}


@cache
def mma_sync_atom(element: str) -> MmaAtom:
    """A warp's `mma.sync`: m16n8k16 for f16 and bf16, m16n8k8 for tf32, m16n8k32 for 8 bits, m8n8k4 for f64."""
    if element not in _ELEMENTS:
        raise LayoutError(f"mma.sync has no atom for {element!r}; it takes {', '.join(_ELEMENTS)}")
    packed, accumulator = _ELEMENTS[element]
    m, n, k = (8, 8, 4) if element == "f64" else (16, 8, 8 * packed)
    return MmaAtom(
        instruction=f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{accumulator}.{element}.{element}.{accumulator}",
        threads=32,
        shape=(m, n, k),
        a=_fragment(m, k, run=packed),
        b=_fragment(n, k, run=packed),
        c=_fragment(m, n, run=2),
    )


@cache
def wgmma_atom(element: str, n: int) -> MmaAtom:
    """A warpgroup's `wgmma`, 64 rows by `n` columns by 32 bytes of k. `a` is the form with A in registers."""
    elements = [name for name in _ELEMENTS if name != "f64"]
    if element not in elements:
        raise LayoutError(f"wgmma has no atom for {element!r}; it takes {', '.join(elements)}")
    if n not in range(8, 257, 8):
        raise LayoutError(f"wgmma needs n to be a multiple of 8 from 8 to 256, not {n}")
    if element == "s8" and n > 24 and n % 16:
        raise LayoutError(f"wgmma on s8 needs n to be 8, 24 or a multiple of 16, not {n}")
    packed, accumulator = _ELEMENTS[element]
    k = 8 * packed
    return MmaAtom(
        instruction=f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{accumulator}.{element}.{element}",
        threads=128,
        shape=(64, n, k),
        a=_fragment(64, k, run=packed, warps=4),
        b=None,
        c=_fragment(64, n, run=2, warps=4),
    )


@cache
def ldmatrix_atom(count: int, transposed: bool = False) -> CopyAtom:
    """Load `count` 8x8 matrices of 16-bit elements, numbered `column + 8 * row + 64 * matrix` as they lie in memory.

    In `source`, a thread's values are the 16-byte row whose address it supplies.
    """
    instruction, rows, registers = _matrix_copy("ldmatrix", count, transposed)
    return CopyAtom(instruction, threads=32, source=rows, destination=registers)


@cache
def stmatrix_atom(count: int, transposed: bool = False) -> CopyAtom:
    """The reverse of `ldmatrix_atom`, with the same numbering."""
    instruction, rows, registers = _matrix_copy("stmatrix", count, transposed)
    return CopyAtom(instruction, threads=32, source=registers, destination=rows, from_registers=True)


@cache
def cp_async_atom(nbytes: int, element_bytes: int = 1) -> CopyAtom:
    """One thread's asynchronous copy of neighbouring elements from global to shared memory."""
    if nbytes not in (4, 8, 16):
        raise LayoutError(f"cp.async copies 4, 8 or 16 bytes, not {nbytes}")
    if element_bytes not in (1, 2, 4, 8, 16) or element_bytes > nbytes:
        raise LayoutError(f"elements of {element_bytes} bytes do not make up a copy of {nbytes}")
    # Only the 16-byte form can bypass L1.
    cache_policy = "cg" if nbytes == 16 else "ca"
    run = Layout((1, nbytes // element_bytes), (0, 1))
    return CopyAtom(f"cp.async.{cache_policy}.shared.global", 1, run, run, element_bytes)


def _fragment(rows: int, columns: int, run: int, warps: int = 1) -> Layout:
    """The pattern that all tensor-core operands share.

    A warp covers 8 rows at a time, four lanes to a row and `run` adjacent columns to a lane. Further values
    repeat that block down the warp's rows, then across the columns. Warps split the rows.
    """
    warp_rows = rows // warps
    thread = [(4, run * rows), (8, 1), (warps, warp_rows)]
    value = [(run, rows), (warp_rows // 8, 8), (columns // (4 * run), 4 * run * rows)]
    return _thread_value(thread, value)


def _matrix_copy(opcode: str, count: int, transposed: bool) -> tuple[str, Layout, Layout]:
    if count not in (1, 2, 4):
        raise LayoutError(f"{opcode} moves 1, 2 or 4 matrices, not {count}")
    instruction = f"{opcode}.sync.aligned.m8n8.x{count}{'.trans' if transposed else ''}.shared.b16"
    # The addresses of lanes past 8 * count are ignored; repeating the earlier ones keeps them valid.
    rows = _thread_value([(8 * count, 8), (4 // count, 0)], [(8, 1)])
    along, across = (8, 1) if transposed else (1, 8)
    registers = _thread_value([(4, 2 * along), (8, across)], [(2, along), (count, 64)])
    return instruction, rows, registers


def _thread_value(thread: list[tuple[int, int]], value: list[tuple[int, int]]) -> Layout:
    return Layout.stack(*(Layout.from_modes(mode for mode in modes if mode[0] > 1) for modes in (thread, value)))
