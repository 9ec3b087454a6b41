"""TMA after threads' accesses to the same bytes, in shared and in global memory."""

import numpy as np
import pytest

from tilec.launch_plan import TensorMap


def ptx(text):
    return f'llvm.inline_asm has_side_effects "{text};", "" : () -> ()'


ALL = "nvvm.fence.proxy {kind = #nvvm.proxy_kind<async>}"
GLOBAL = "nvvm.fence.proxy {kind = #nvvm.proxy_kind<async.global>}"
SHARED = "nvvm.fence.proxy {kind = #nvvm.proxy_kind<async.shared>, space = #nvvm.shared_space<cta>}"
CLUSTER = SHARED.replace("<cta>", "<cluster>")
BARRIER, CLUSTER_BARRIER = "nvvm.barrier0", "nvvm.cluster.arrive nvvm.cluster.wait"
START = f"""
    %first = arith.cmpi eq, %tid, %c0 : i32
    %leads = arith.cmpi eq, %block, %c0 : i32
    %smem_bar = at %smem[%c16384] : i8
    %peer = llvm.addrspacecast %smem : !llvm.ptr<3> to !llvm.ptr<7>
    scf.if %first {{
      nvvm.mbarrier.init %smem_bar, %c1 : !llvm.ptr<3>, i32
    }}
    {BARRIER}
"""
COPY = """nvvm.cp.async.bulk.tensor.shared.cluster.global %peer, %map, %smem_bar, box[%c0] : !llvm.ptr<7>, !llvm.ptr"""


def load(phase=0, fence="", copy=COPY + " // here"):
    return f"""
        scf.if %first {{
          {fence}
          nvvm.mbarrier.arrive.expect_tx %smem_bar, %c256 : !llvm.ptr<3>, i32
          {copy}
        }}
        nvvm.mbarrier.try_wait.parity %smem_bar, %c{phase}, %c0 : !llvm.ptr<3>, i32, i32
    """


@pytest.fixture
def launch():
    x = np.zeros(64, np.int32)
    return {"threads": 64, "x": x, "map": TensorMap(x.ctypes.data, 4, (64,), (), (64,), 0)}


USES = {
    "read": "%v = get %smem[%tid] : i32 // other\n",
    "write": "put %tid, %smem[%tid] : i32 // other\n",
}


@pytest.mark.parametrize("use", USES)
def test_a_refill_needs_a_fence_after_the_threads(run, launch, use):
    def kernel(user="", issuer="", early=""):
        return f"{START}{load(copy=COPY)}{early}\n{USES[use]}{user}\n{BARRIER}{load(1, issuer)}"

    for fence in (ALL, SHARED, CLUSTER, ptx("fence.proxy.async.shared::cta")):
        run(kernel(user=fence), **launch)
        run(kernel(issuer=fence), **launch)
    one_warp = f"scf.if %first {{ {ALL} }}"
    for wrong in ({}, {"early": ALL}, {"user": GLOBAL}, {"user": one_warp}, {"user": ptx("fence.proxy.async.global")}):
        run.fault(f"no proxy fence between the {use} .* asynchronous write", kernel(**wrong), **launch)


def test_a_fence_on_one_block_does_not_cover_the_readers_of_its_peer(run, launch):
    multicast = """%both = arith.constant 3 : i16
        llvm.inline_asm has_side_effects
          "@$5 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [$0], [$1, {$2}], [$3], $4;",
          "r,l,r,r,h,b" %smem, %map, %c0, %smem_bar, %both, %leads
          : (!llvm.ptr<3>, !llvm.ptr, i32, !llvm.ptr<3>, i16, i1) -> ()"""  # noqa: E501

    def kernel(user="", issuer=""):
        return f"{START}{load(copy=COPY)}{USES['read']}{user}\n{CLUSTER_BARRIER}{load(1, issuer, multicast)}"

    launch |= {"blocks": 2, "cluster": 2}
    run(kernel(user=SHARED), **launch)
    run(kernel(issuer=CLUSTER), **launch)
    run.fault(r"no proxy fence between the read .* block \(1, 0, 0\)", kernel(issuer=SHARED), **launch)


WRITES = {
    "store": "put %c7, %x[%tid] : i32 // other\n",
    "atomic": "%p = at %x[%tid] : i32 %old = llvm.atomicrmw add %p, %c7 monotonic : !llvm.ptr<1>, i32 // other\n",
}


@pytest.mark.parametrize("write", WRITES)
def test_a_tma_load_needs_a_global_fence_after_a_write(run, launch, write):
    def kernel(writer="", issuer="", early=""):
        return f"{START}{early}\n{WRITES[write]}{writer}\n{BARRIER}{load(0, issuer)}"

    for fence in (ALL, GLOBAL, ptx("fence.proxy.async"), ptx("fence.proxy.async.global")):
        run(kernel(writer=fence), **launch)
        run(kernel(issuer=fence), **launch)
    for wrong in ({}, {"early": ALL}, {"writer": SHARED}, {"issuer": CLUSTER}):
        run.fault("no proxy fence on global memory .* TMA load of element", kernel(**wrong), **launch)


def test_a_tma_store_needs_a_global_fence_after_a_store(run, launch):
    def kernel(fence):
        return f"""{START}{WRITES["store"]}
            put %tid, %smem[%tid] : i32
            {fence} {BARRIER}
            scf.if %first {{
              nvvm.cp.async.bulk.tensor.global.shared.cta %map, %smem, box[%c0] : !llvm.ptr, !llvm.ptr<3> // here
              nvvm.cp.async.bulk.commit.group
              nvvm.cp.async.bulk.wait_group 0
            }}"""

    run(kernel(ALL), **launch)
    assert (launch["x"] == np.arange(64)).all()
    run.fault("no proxy fence on global memory .* TMA store", kernel(SHARED), **launch)


def test_a_fence_between_blocks_lies_before_the_flag_is_set_or_after_it_is_read(run, launch):
    def kernel(before_set="", after_set="", before_read="", after_read=""):
        flag = "llvm.atomicrmw add %flag, %c1 acq_rel : !llvm.ptr<1>, i32"
        return f"""{START}
            scf.if %leads {{
              {WRITES["store"]} {before_set} {BARRIER}
              scf.if %first {{ %set = {flag} }}
              {after_set}
            }} else {{
              {before_read}
              scf.if %first {{ %seen = {flag} }}
              {BARRIER} {load(0, after_read)}
            }}"""

    launch |= {"blocks": 2, "flag": np.zeros(1, np.int32)}
    run(kernel(before_set=GLOBAL), **launch)
    run(kernel(after_read=GLOBAL), **launch)
    for wrong in ({}, {"after_set": GLOBAL}, {"before_read": GLOBAL}):
        run.fault("no proxy fence on global memory .* by another block", kernel(**wrong), **launch)
