"""Atoms against the PTX ISA's rules for the row and column of each fragment element."""

from collections.abc import Callable

import pytest

from tilec.errors import LayoutError
from tilec.layout import Layout, cp_async_atom, ldmatrix_atom, mma_sync_atom, stmatrix_atom, wgmma_atom

# (group = lane // 4, member = lane % 4, element number) -> (row, column). B is k by n here, as in the ISA.
Rule = Callable[[int, int, int], tuple[int, int]]

BITS = {"f16": 16, "bf16": 16, "tf32": 32, "s8": 8, "e4m3": 8, "e5m2": 8, "f64": 64}
A_RULES: dict[int, Rule] = {
    8: lambda group, member, i: (group if i % 8 < 4 else group + 8, member * 4 + i % 4 + (16 if i >= 8 else 0)),
    16: lambda group, member, i: (group if i in (0, 1, 4, 5) else group + 8, member * 2 + i % 2 + (8 if i >= 4 else 0)),
    32: lambda group, member, i: (group if i in (0, 2) else group + 8, member if i < 2 else member + 4),
    64: lambda group, member, i: (group, member),
}
B_RULES: dict[int, Rule] = {
    8: lambda group, member, i: (member * 4 + i % 4 + (16 if i >= 4 else 0), group),
    16: lambda group, member, i: (member * 2 + i % 2 + (8 if i >= 2 else 0), group),
    32: lambda group, member, i: (member if i == 0 else member + 4, group),
    64: lambda group, member, i: (member, group),
}


def accumulator_rule(group: int, member: int, i: int) -> tuple[int, int]:
    return group if i % 4 < 2 else group + 8, member * 2 + i % 2 + 8 * (i // 4)


def check_fragment(layout: Layout | None, threads: int, rows: int, columns: int, rule: Rule) -> None:
    assert layout is not None
    assert (layout.rank, layout[0].size) == (2, threads)
    assert sorted(layout.table()) == list(range(rows * columns))
    for position, index in enumerate(layout.table().tolist()):
        i, thread = divmod(position, threads)
        warp, lane = divmod(thread, 32)
        row, column = rule(lane // 4, lane % 4, i)
        assert (index % rows, index // rows) == (16 * warp + row, column)


@pytest.mark.parametrize("element", BITS)
def test_mma_sync(element: str) -> None:
    atom, bits = mma_sync_atom(element), BITS[element]
    m, n, k = atom.shape
    assert (atom.threads, m, n, k) == (32, 8 if bits == 64 else 16, 8, 256 // bits)
    check_fragment(atom.a, 32, m, k, A_RULES[bits])
    check_fragment(atom.b, 32, n, k, lambda group, member, i: B_RULES[bits](group, member, i)[::-1])
    check_fragment(atom.c, 32, m, n, accumulator_rule)


@pytest.mark.parametrize("n", [8, 24, 112, 256])
@pytest.mark.parametrize("element", [element for element in BITS if element != "f64"])
def test_wgmma(element: str, n: int) -> None:
    atom, bits = wgmma_atom(element, n), BITS[element]
    assert (atom.threads, atom.shape, atom.b) == (128, (64, n, 256 // bits), None)
    check_fragment(atom.a, 128, 64, 256 // bits, A_RULES[bits])
    check_fragment(atom.c, 128, 64, n, accumulator_rule)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_matrix_copies(count: int, transposed: bool) -> None:
    load, store = ldmatrix_atom(count, transposed), stmatrix_atom(count, transposed)
    assert (store.source, store.destination) == (load.destination, load.source)
    assert [mode.size for mode in (*load.source, *load.destination)] == [32, 8, 32, 2 * count]
    assert set(load.source.table()) == set(range(64 * count))
    for lane in range(32):
        for i in range(2 * count):
            matrix, half = divmod(i, 2)
            row, column = lane // 4, 2 * (lane % 4) + half
            if transposed:
                row, column = column, row
            # Lane 8 * matrix + row supplies the address of that row.
            assert load.destination(lane, i) == load.source(8 * matrix + row, column) == 64 * matrix + 8 * row + column


@pytest.mark.parametrize("nbytes", [4, 8, 16])
def test_cp_async(nbytes: int) -> None:
    atom = cp_async_atom(nbytes)
    assert (atom.threads, atom.source) == (1, atom.destination)
    assert [atom.source(0, byte) for byte in range(atom.source.size)] == list(range(nbytes))


def test_instruction_names() -> None:
    assert mma_sync_atom("bf16").instruction == "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    assert mma_sync_atom("s8").instruction == "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
    assert wgmma_atom("tf32", 56).instruction == "wgmma.mma_async.sync.aligned.m64n56k8.f32.tf32.tf32"
    assert ldmatrix_atom(4, True).instruction == "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
    assert stmatrix_atom(2, False).instruction == "stmatrix.sync.aligned.m8n8.x2.shared.b16"
    assert cp_async_atom(16).instruction == "cp.async.cg.shared.global"
    assert cp_async_atom(8).instruction == "cp.async.ca.shared.global"


@pytest.mark.parametrize(
    ("request_atom", "message"),
    [
        (lambda: mma_sync_atom("f32"), "no atom for 'f32'"),
        (lambda: wgmma_atom("f64", 8), "no atom for 'f64'"),
        (lambda: wgmma_atom("f16", 12), "multiple of 8"),
        (lambda: wgmma_atom("f16", 264), "from 8 to 256"),
        (lambda: wgmma_atom("s8", 56), "multiple of 16"),
        (lambda: ldmatrix_atom(3, False), "1, 2 or 4"),
        (lambda: cp_async_atom(2), "4, 8 or 16"),
    ],
)
def test_instructions_that_do_not_exist_raise(request_atom: Callable[[], object], message: str) -> None:
    with pytest.raises(LayoutError, match=message):
        request_atom()
