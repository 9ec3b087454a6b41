"""Loads, stores, atomics and warp collectives, the races between them, and the profile."""

import numpy as np
import pytest

LANES = np.arange(32)


def test_masked_lanes_touch_nothing(run):
    x, out = np.arange(40, dtype=np.float32), np.zeros(128, np.float32)
    body = """
        %inside = arith.cmpi ult, %tid, %c10 : i32
        %none = llvm.mlir.poison : vector<4xi1>
        %one = llvm.insertelement %inside, %none[%c0 : i32] : vector<4xi1>
        %mask = llvm.shufflevector %one, %none [0, 0, 0, 0] : vector<4xi1>
        %fill = arith.constant dense<-1.0> : vector<4xf32>
        %from = at %x[%tid] : vector<4xf32>
        %to = at %out[%tid] : vector<4xf32>
        %v = llvm.intr.masked.load %from, %mask, %fill {alignment = 16 : i32}
            : (!llvm.ptr<1>, vector<4xi1>, vector<4xf32>) -> vector<4xf32>
        %most = arith.constant dense<[true, true, false, true]> : vector<4xi1>
        llvm.intr.masked.store %v, %to, %most {alignment = 16 : i32} : vector<4xf32>, vector<4xi1> into !llvm.ptr<1>"""
    run(body, x=x, out=out)
    assert (out == np.where(np.arange(128) % 4 == 2, 0, np.concatenate([x, np.full(88, -1)]))).all()


def test_predicated_ptx_load_keeps_the_tied_value(run):
    x, out = np.arange(8, dtype=np.int32), np.zeros(64, np.int32)
    body = """
        %inside = arith.cmpi ult, %tid, %limit : i32
        %from = at %x[%tid] : i64
        %v = llvm.inline_asm has_side_effects "@$3 ld.global.L1::evict_last.v2.b32 {$0, $1}, [$2 + 8];",
            "=r,=r,l,b,0,1" %from, %inside, %c77, %c77 : (!llvm.ptr<1>, i1, i32, i32) -> !llvm.struct<(i32, i32)>
        %a = llvm.extractvalue %v[0] : !llvm.struct<(i32, i32)>
        %b = llvm.extractvalue %v[1] : !llvm.struct<(i32, i32)>
        %to = at %out[%tid] : i64
        llvm.inline_asm has_side_effects "st.global.cs.v2.b32 [$0], {$1, $2};", "l,r,r" %to, %b, %a
            : (!llvm.ptr<1>, i32, i32) -> ()"""
    run(body, x=x, out=out, limit=3)
    assert out.tolist() == [3, 2, 5, 4, 7, 6] + [77] * 58
    run(body, x=x, out=out, limit=0)
    assert (out == 77).all()


def test_atomics_on_one_address_are_serial(run):
    counts, tickets, sums = np.zeros(2, np.int32), np.zeros(64, np.int32), np.zeros(2, np.float32)
    body = """
        %i = arith.remui %tid, %c2 : i32
        %cell = at %counts[%i] : i32
        %ticket = llvm.atomicrmw add %cell, %c1 monotonic : !llvm.ptr<1>, i32
        put %ticket, %tickets[%tid] : i32
        %f = arith.sitofp %tid : i32 to f32
        llvm.inline_asm has_side_effects "red.relaxed.gpu.global.add.v2.f32 [$0], {$1, 0f3F800000};", "l,f" %sums, %f
            : (!llvm.ptr<1>, f32) -> ()"""
    run(body, threads=64, counts=counts, tickets=tickets, sums=sums)
    assert (counts.tolist(), sorted(tickets[::2]), sums.tolist()) == ([32, 32], list(range(32)), [2016, 64])


def test_compare_and_swap_in_shared_memory_has_one_winner(run):
    out = np.zeros(64, np.int8)
    body = """
        put %all, %smem[%c0] : i32
        nvvm.barrier0
        %pair = llvm.cmpxchg %smem, %all, %tid acq_rel monotonic : !llvm.ptr<3>, i32
        %won = llvm.extractvalue %pair[1] : !llvm.struct<(i32, i1)>
        %byte = arith.extui %won : i1 to i8
        put %byte, %out[%tid] : i8"""
    run(body, threads=64, out=out)
    assert out.sum() == 1


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("%r = nvvm.shfl.sync bfly %all, %tid, %c5, %c31 : i32 -> i32", LANES ^ 5),
        ("%r = nvvm.shfl.sync up %all, %tid, %c2, %c0 : i32 -> i32", np.where(LANES < 2, LANES, LANES - 2)),
        ("%r = nvvm.shfl.sync down %all, %tid, %c2, %c31 : i32 -> i32", np.where(LANES > 29, LANES, LANES + 2)),
        ("%r = nvvm.shfl.sync idx %all, %tid, %c3, %c6175 : i32 -> i32", LANES // 8 * 8 + 3),
        ("%r = nvvm.vote.sync ballot %all, %odd -> i32", np.int32(-0x55555556)),
        ("%r = nvvm.redux.sync add %tid, %all : i32 -> i32", 496),
        ("%e = nvvm.elect.sync -> i1\n%r = arith.extui %e : i1 to i32", LANES == 0),
    ],
)
def test_warp_collectives(run, line, expected):
    out = np.zeros(32, np.int32)
    run(f"%odd = arith.trunci %tid : i32 to i1\n{line}\nput %r, %out[%tid] : i32", out=out)
    assert (out == expected).all()


@pytest.mark.parametrize("layout", ["row", "col"])
def test_ldmatrix_and_stmatrix(run, layout):
    x, registers, back = np.arange(256, dtype=np.int16), np.zeros((2, 32, 2), np.int16), np.zeros(256, np.int16)
    attributes = f"layout = #nvvm.mma_layout<{layout}>, eltType = #nvvm.ld_st_matrix_elt_type<b16>, "
    attributes += "shape = #nvvm.ld_st_matrix_shape<m = 8, n = 8>"
    body = f"""
        %row = get %x[%tid] : vector<8xi16>
        put %row, %smem[%tid] : vector<8xi16>
        nvvm.bar.warp.sync %all : i32
        %smem_row = at %smem[%tid] : vector<8xi16>
        %m = nvvm.ldmatrix %smem_row {{num = 2 : i32, {attributes}}} : (!llvm.ptr<3>) -> !llvm.struct<(i32, i32)>
        %m0 = llvm.extractvalue %m[0] : !llvm.struct<(i32, i32)>
        %m1 = llvm.extractvalue %m[1] : !llvm.struct<(i32, i32)>
        %later = arith.addi %tid, %c32 : i32
        put %m0, %registers[%tid] : i32
        put %m1, %registers[%later] : i32
        %smem_far = at %smem[%later] : vector<8xi16>
        nvvm.stmatrix %smem_far, %m1, %m0, %m0, %m1 {{{attributes}}} : !llvm.ptr<3>, i32, i32, i32, i32
        nvvm.bar.warp.sync %all : i32
        %stored = get %smem[%later] : vector<8xi16>
        put %stored, %back[%tid] : vector<8xi16>"""
    run(body, x=x, registers=registers, back=back)
    matrices = x.reshape(4, 8, 8)
    for matrix, lane, half in np.ndindex(2, 32, 2):
        row, column = (lane // 4, lane % 4 * 2 + half)[:: 1 if layout == "row" else -1]
        assert registers[matrix, lane, half] == matrices[matrix, row, column]
    assert (back.reshape(4, 8, 8) == matrices[[1, 0, 0, 1]]).all()


EXCHANGE = """
    %partner = arith.xori %tid, %c{distance} : i32
    put %tid, %smem[%tid] : i32 // {marks[0]}
    {first}
    %x = get %smem[%partner] : i32 // {marks[1]}
    {second}
    %byte = arith.muli %tid, %c4 : i32
    %small = arith.trunci %x : i32 to i8
    put %small, %smem[%byte] : i8 // {marks[2]}
    %y = get %smem[%tid] : i32
    put %y, %out[%tid] : i32"""
BARRIER, WARP_SYNC = "nvvm.barrier0", "nvvm.bar.warp.sync %all : i32"


@pytest.mark.parametrize(("distance", "sync"), [(32, BARRIER), (1, WARP_SYNC), (0, "")])
def test_ordered_exchange(run, distance, sync):
    out = np.zeros(64, np.int32)
    run(EXCHANGE.format(distance=distance, first=sync, second=sync, marks="abc"), threads=64, out=out)
    assert (out == np.arange(64) ^ distance).all()


@pytest.mark.parametrize(("distance", "weak"), [(32, ""), (32, WARP_SYNC), (1, "")])
def test_races(run, distance, weak):
    out = np.zeros(64, np.int32)
    body = EXCHANGE.format(distance=distance, first=weak, second=BARRIER, marks=["other", "here", ""])
    run.fault("race in shared memory: this read .* after the write", body, threads=64, out=out)
    body = EXCHANGE.format(distance=distance, first=BARRIER, second=weak, marks=["", "other", "here"])
    run.fault("race in shared memory: this write .* after the read", body, threads=64, out=out)


def test_stores_to_one_place_race_only_if_they_differ(run):
    out = np.zeros(64, np.int32)
    same = "put %c7, %smem[%c0] : i32\n"
    run(f"{same}{same}nvvm.barrier0\n%x = get %smem[%c0] : i32\nput %x, %out[%tid] : i32", threads=64, out=out)
    assert (out == 7).all()
    run.fault("race", "put %tid, %smem[%c0] : i32 // here")
    run.fault("race", "put %c7, %smem[%c0] : i32 // other\nput %c8, %smem[%c0] : i32 // here", threads=64)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%v = get %x[%tid] : i32", r"out-of-bounds read .* element 40 of 'x', which has 40 .* warp 1\)"),
        ("%p = at %x[%c1] : i32 %v = get %p[%c0] : vector<4xi32>", "misaligned read: it needs 16-byte alignment"),
        ("put %tid, %smem[%c8192] : i32", "out-of-bounds write of 4 bytes at byte 32768 of 32768"),
        ("%smem_odd = at %smem[%c2] : i8 put %c0, %smem_odd[%c0] : i32", "misaligned write of 4 bytes at byte 2"),
        ("put %tid, %smem[%tid] : i32 %v = get %smem[%c64] : i32", "that nothing wrote, at byte 256"),
    ],
)
def test_bad_addresses(run, body, message):
    run.fault(message, f"{body} // here", threads=64, x=np.zeros(40, np.int32))


def test_profile(run):
    raw = np.zeros(4096, np.int32)
    body = """
        %wide = arith.muli %tid, %c8 : i32
        %near = get %x[%tid] : i32 // coalesced
        %far = get %x[%wide] : i32 // scattered
        put %tid, %smem[%wide] : i32 // eight-way
        nvvm.barrier0
        %one = get %smem[%c0] : i32 // broadcast"""
    profile = run(body, threads=64, x=raw[-raw.ctypes.data % 32 // 4 :], options={"profile": True})
    counts = {mark: profile.lines["-", run.line(mark)] for mark in ("coalesced", "scattered", "eight-way", "broadcast")}
    assert (counts["coalesced"].global_sectors, counts["scattered"].global_sectors) == (8, 64)
    assert (counts["eight-way"].bank_conflicts, counts["broadcast"].bank_conflicts) == (14, 0)
    assert (profile.total.global_requests, profile.total.shared_requests) == (4, 4)
    assert len(str(profile).splitlines()) == 5
