"""cp.async, TMA, mbarriers and clusters."""

from dataclasses import replace

import numpy as np
import pytest

from tilec.errors import LaunchError
from tilec.launch_plan import TensorMap

TWO_COPIES = """
    %next = arith.addi %tid, %c32 : i32
    %from = at %x[%tid] : vector<4xi32>
    %smem_a = at %smem[%tid] : vector<4xi32>
    %smem_b = at %smem[%next] : vector<4xi32>
    %size = arith.minui %tid, %c16 : i32
    nvvm.cp.async.shared.global %smem_a, %from, 16, cache = cg, %size : !llvm.ptr<3>, !llvm.ptr<1>, i32 // other
    nvvm.cp.async.commit.group
    nvvm.cp.async.shared.global %smem_b, %from, 16, cache = cg : !llvm.ptr<3>, !llvm.ptr<1>
    nvvm.cp.async.commit.group
    {wait}
    %i = arith.xori %tid, %c{distance} : i32
    %v = get %smem[%i] : vector<4xi32> // here
    put %v, %out[%i] : vector<4xi32>"""


@pytest.fixture
def arrays():
    return {"x": np.full((32, 16), 9, np.uint8), "out": np.ones((32, 16), np.uint8)}


@pytest.mark.parametrize(("barrier", "distance"), [("", 0), ("nvvm.barrier0", 1)])
def test_cp_async_fills_with_zeros(run, arrays, barrier, distance):
    run(TWO_COPIES.format(wait=f"nvvm.cp.async.wait.group 1 {barrier}", distance=distance), **arrays)
    assert (arrays["out"] == 9 * np.tri(32, 16, -1)).all()


@pytest.mark.parametrize(
    ("wait", "distance"),
    [
        ("nvvm.cp.async.wait.group 2 nvvm.barrier0", 0),
        ("nvvm.cp.async.wait.group 0", 1),
        ("nvvm.barrier0 nvvm.cp.async.wait.group 0", 1),
    ],
)
def test_cp_async_needs_its_wait_and_then_a_barrier(run, arrays, wait, distance):
    run.fault("race .* after the cp.async", TWO_COPIES.format(wait=wait, distance=distance), **arrays)


def test_cp_async_reads_global_memory_late(run, arrays):
    run(TWO_COPIES.format(wait="put %c5, %from[%c0] : i32 nvvm.cp.async.wait.group 0", distance=0), **arrays)
    assert (arrays["out"][1:, 0] == 5).all()


def test_cp_async_signals_an_mbarrier(run, arrays):
    wait = """
        nvvm.cp.async.mbarrier.arrive %smem_bar {noinc = true} : !llvm.ptr<3>
        nvvm.mbarrier.try_wait.parity %smem_bar, %c0, %c0 : !llvm.ptr<3>, i32, i32"""
    run(MBARRIER.replace("%c1 ", "%c32 ") + "nvvm.barrier0" + TWO_COPIES.format(wait=wait, distance=1), **arrays)
    assert (arrays["out"] == 9 * np.tri(32, 16, -1)).all()


MBARRIER = """
    %first = arith.cmpi eq, %tid, %c0 : i32
    %smem_bar = at %smem[%c16384] : i8
    scf.if %first {
      nvvm.mbarrier.init %smem_bar, %c1 : !llvm.ptr<3>, i32
    }
"""
EXPECT = "nvvm.mbarrier.arrive.expect_tx %smem_bar, %bytes : !llvm.ptr<3>, i32"
LOAD = """%peer = llvm.addrspacecast %smem : !llvm.ptr<3> to !llvm.ptr<7>
    nvvm.cp.async.bulk.tensor.shared.cluster.global %peer, %map, %smem_bar, box[%x, %y] : !llvm.ptr<7>, !llvm.ptr"""
WAIT = """llvm.inline_asm has_side_effects
    "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], 0; @!p bra AGAIN; }", "r" %smem_bar
    : (!llvm.ptr<3>) -> ()"""
DUMP = """
    scf.for %i = %tid to %c512 step %c64 : i32 {
      %v = get %smem[%i] : i16 // here
      %offset = arith.muli %block, %c512 : i32
      %j = arith.addi %i, %offset : i32
      put %v, %out[%j] : i16
    }"""


def tma_load(*, barrier="nvvm.barrier0", load=LOAD, wait=WAIT, then=DUMP):
    return f"{MBARRIER}{barrier}\nscf.if %first {{\n{EXPECT}\n{load}\n}}\n{wait}\n{then}"


def tensor_map(tensor, width=64, swizzle=0):
    return TensorMap(tensor.ctypes.data, 2, tensor.shape[::-1], tensor.strides[:1], (width, 512 // width), swizzle)


@pytest.fixture
def tma():
    tensor = np.arange(1, 40 * 72 + 1, dtype=np.int16).reshape(40, 72)
    out = np.zeros(1024, np.int16)
    return {"threads": 64, "mapped": [tensor], "map": tensor_map(tensor), "out": out, "bytes": 1024, "x": 0, "y": 0}


@pytest.mark.parametrize(("width", "swizzle"), [(64, 0), (16, 32), (32, 64), (64, 128)])
def test_tma_load_swizzles_and_fills(run, tma, width, swizzle):
    (tensor,) = tma["mapped"]
    run(tma_load(), **tma | {"map": tensor_map(tensor, width, swizzle), "x": 64, "y": -2})
    box = np.pad(tensor, ((2, 0), (0, 64)))[: 512 // width, 64 : 64 + width]
    lines, stored = box.reshape(8, 8, 8), tma["out"][:512].reshape(8, 8, 8)
    for line, chunk in np.ndindex(8, 8):
        assert (stored[line, chunk ^ line % max(swizzle // 16, 1)] == lines[line, chunk]).all()


def test_tma_load_faults(run, tma):
    run.fault("race .* after the asynchronous copy", tma_load(wait="nvvm.barrier0"), **tma)
    run.fault("lacks 0 arrivals and 16 bytes", tma_load(then=""), **tma | {"bytes": 1040})
    run.fault("misaligned TMA box", tma_load(then=""), **tma | {"x": 3})
    run.fault("use of an mbarrier is not ordered after", tma_load(barrier="", then=""), **tma)
    run.fault("exits while this access may still reach", tma_load(wait="", then=""), **tma)
    clobber = "nvvm.barrier0 put %c0, %smem_bar[%c0] : i32 nvvm.barrier0"
    run.fault("was overwritten by the write", tma_load(barrier=clobber, then=""), **tma)


def test_a_box_that_leaves_its_map_needs_the_maps_first_byte(run, tma):
    (tensor,) = tma["mapped"]
    early = replace(tma["map"], address=tensor.ctypes.data - 8 * tensor.strides[0])
    run(tma_load(), **tma | {"map": early, "y": 8})
    assert (tma["out"][:512].reshape(8, 64) == tensor[:8, :64]).all()
    run.fault("reads the map's first byte", tma_load(then=""), **tma | {"map": early, "y": 36})


@pytest.mark.parametrize("change", [{"strides": (136,)}, {"box": (512, 1)}, {"swizzle": 64}, {"extents": (0, 4)}])
def test_invalid_tensor_maps(run, tma, change):
    with pytest.raises(LaunchError, match="invalid tensor map"):
        run("", **tma | {"map": replace(tma["map"], **change)})


def test_multicast(run, tma):
    load = """
        %leads = arith.cmpi eq, %block, %c1 : i32
        %both = arith.constant 3 : i16
        llvm.inline_asm has_side_effects
          "@$5 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [$0], [$1, {$2, $2}], [$3], $4;",
          "r,l,r,r,h,b" %smem, %map, %c8, %smem_bar, %both, %leads
          : (!llvm.ptr<3>, !llvm.ptr, i32, !llvm.ptr<3>, i16, i1) -> ()"""  # noqa: E501
    barrier = "nvvm.fence.mbarrier.init nvvm.cluster.arrive.relaxed nvvm.cluster.wait"
    run(tma_load(barrier=barrier, load=load), blocks=2, cluster=2, **tma)
    assert (tma["out"].reshape(2, 8, 64) == tma["mapped"][0][8:16, 8:]).all()
    run.fault("mbarrier", tma_load(load=load, then=""), blocks=2, cluster=2, **tma)


def tma_store(fence="nvvm.fence.proxy {kind = #nvvm.proxy_kind<async>}", wait="nvvm.cp.async.bulk.wait_group 0 {read}"):
    return f"""
        %fill = arith.constant dense<-1> : vector<8xi16>
        put %fill, %smem[%tid] : vector<8xi16>
        {fence}
        nvvm.barrier0
        %first = arith.cmpi eq, %tid, %c0 : i32
        scf.if %first {{
          nvvm.cp.async.bulk.tensor.global.shared.cta %map, %smem, box[%c16, %c36] : !llvm.ptr, !llvm.ptr<3> // here
          nvvm.cp.async.bulk.commit.group
          {wait}
        }}"""


def test_tma_store_clips(run, tma):
    run(tma_store(), **tma)
    (tensor,) = tma["mapped"]
    assert (tensor[36:, 16:] == -1).all() and (tensor == -1).sum() == 4 * 56


def test_tma_store_faults(run, tma):
    run.fault("no proxy fence", tma_store(fence=""), **tma)
    run.fault("exits while this TMA store may still be reading", tma_store(wait=""), **tma)
    reuse = tma_store().replace("// here", "// other") + "\nput %fill, %smem[%tid] : vector<8xi16> // here"
    run.fault("race .* after the TMA store", reuse, **tma)


PEER = """
    %other = arith.xori %block, %c1 : i32
    %peer = nvvm.mapa %smem, %other : !llvm.ptr<3> -> !llvm.ptr<7>
    %row = arith.muli %block, %c32 : i32
    %i = arith.addi %row, %tid : i32
"""


def test_reading_a_peer(run):
    def kernel(arrive="nvvm.cluster.arrive", end="nvvm.cluster.arrive.relaxed nvvm.cluster.wait"):
        return f"""{PEER}
            put %i, %smem[%tid] : i32
            {arrive} nvvm.cluster.wait
            %x = get %peer[%tid] : i32 // here
            put %x, %out[%i] : i32
            {end}"""

    launch = {"blocks": 2, "cluster": 2, "out": np.zeros(64, np.int32)}
    run(kernel(), **launch)
    assert (launch["out"] == np.arange(64) ^ 32).all()
    run.fault("race in shared memory", kernel(arrive="nvvm.cluster.arrive.relaxed"), **launch)
    run.fault("which has exited", kernel(end=""), **launch)


def test_st_async(run):
    out = np.zeros(64, np.int32)
    body = f"""{PEER}{MBARRIER}
        nvvm.cluster.arrive nvvm.cluster.wait
        scf.if %first {{
          {EXPECT}
        }}
        %to = at %peer[%tid] : i32
        %peer_bar = at %peer[%c16384] : i8
        llvm.inline_asm has_side_effects "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];",
            "r,r,r" %to, %i, %peer_bar : (!llvm.ptr<7>, i32, !llvm.ptr<7>) -> ()
        {WAIT}
        %x = get %smem[%tid] : i32
        put %x, %out[%i] : i32"""  # noqa: E501
    run(body, blocks=2, cluster=2, out=out, bytes=128)
    assert (out == np.arange(64) ^ 32).all()
