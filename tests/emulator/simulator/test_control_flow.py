"""Divergence, the order of warps and blocks, and the ways a kernel talks back."""

import numpy as np
import pytest

from tilec.errors import LaunchError


def test_divergent_loops_and_branches(run):
    out = np.zeros(64, np.int32)
    body = """
        %total, %last = scf.for %i = %c1 to %tid step %c3 iter_args(%sum = %c0, %previous = %c0) -> (i32, i32) : i32 {
          %end:2 = scf.while (%n = %i, %steps = %c0) : (i32, i32) -> (i32, i32) {
            %more = arith.cmpi ne, %n, %c1 : i32
            scf.condition(%more) %n, %steps : i32, i32
          } do {
          ^body(%n: i32, %steps: i32):
            %odd = arith.trunci %n : i32 to i1
            %next = scf.if %odd -> i32 {
              %up = arith.addi %n, %c1 : i32
              scf.yield %up : i32
            } else {
              %half = arith.divui %n, %c2 : i32
              scf.yield %half : i32
            }
            %counted = arith.addi %steps, %tid : i32
            scf.yield %next, %counted : i32, i32
          }
          %new = arith.addi %previous, %end#1 : i32
          scf.yield %new, %sum : i32, i32
        }
        put %total, %out[%tid] : i32"""
    run(body, threads=64, out=out)
    for thread in range(64):
        total = previous = 0
        for n in range(1, thread, 3):
            steps = 0
            while n != 1:
                n, steps = n + 1 if n % 2 else n // 2, steps + thread
            total, previous = previous + steps, total
        assert out[thread] == total


def test_warps_in_different_branches_take_turns(run):
    """Each branch waits for the other inside a loop, so the block cannot stay in lockstep."""
    out = np.zeros(64, np.int32)
    body = """
        %lane = arith.remui %tid, %c32 : i32
        %produces = arith.cmpi ult, %tid, %c32 : i32
        %total = scf.for %i = %c0 to %c3 step %c1 iter_args(%sum = %c0) -> i32 : i32 {
          %got = scf.if %produces -> i32 {
            %x = arith.addi %i, %tid : i32
            put %x, %smem[%lane] : i32
            nvvm.barrier.arrive id = %c1 number_of_threads = %c64
            nvvm.barrier id = %c2 number_of_threads = %c64
            scf.yield %c1 : i32
          } else {
            nvvm.barrier id = %c1 number_of_threads = %c64
            %x = get %smem[%lane] : i32
            nvvm.barrier.arrive id = %c2 number_of_threads = %c64
            scf.yield %x : i32
          }
          %new = arith.addi %sum, %got : i32
          scf.yield %new : i32
        }
        put %total, %out[%tid] : i32"""
    run(body, threads=64, out=out)
    assert out.tolist() == [3] * 32 + [3 * lane + 3 for lane in range(32)]


@pytest.mark.parametrize("aliased", [False, True])
def test_a_missing_barrier_in_global_memory_gives_a_wrong_value(run, aliased):
    def is_right(barrier, seed):
        scratch, out = np.zeros(128, np.int32), np.zeros(128, np.int32)
        body = f"""
            put %tid, %scratch[%tid] : i32
            {barrier}
            %mirror = arith.subi %c127, %tid : i32
            %x = get %{"alias" if aliased else "scratch"}[%mirror] : i32
            put %x, %out[%tid] : i32"""
        run(body, threads=128, scratch=scratch, alias=scratch[:], out=out, options={"seed": seed})
        return out.tolist() == list(range(127, -1, -1))

    assert all(is_right("nvvm.barrier0", seed) for seed in range(5))
    assert sum(not is_right("", seed) for seed in range(10)) >= 5


def test_a_spinning_block_lets_later_ones_run(run):
    turn, order = np.array([3], np.int32), np.zeros(4, np.int32)
    body = """
        %first = arith.cmpi eq, %tid, %c0 : i32
        scf.if %first {
          scf.while : () -> () {
            %now = llvm.load volatile %turn : !llvm.ptr<1> -> i32
            %wait = arith.cmpi ne, %now, %block : i32
            scf.condition(%wait)
          } do {
            scf.yield
          }
          %old = llvm.atomicrmw sub %turn, %c1 acq_rel : !llvm.ptr<1>, i32
          put %old, %order[%block] : i32
        }
        nvvm.barrier0"""
    run(body, threads=64, blocks=4, turn=turn, order=order)
    assert (turn[0], order.tolist()) == (-1, [0, 1, 2, 3])


def test_deadlock_says_who_waits_on_what(run):
    body = """
        %low = arith.cmpi ult, %tid, %c64 : i32
        %third = arith.cmpi ult, %tid, %c96 : i32
        scf.if %low {
          nvvm.barrier0 // here
        } else {
          scf.if %third {
            nvvm.barrier id = %c5 number_of_threads = %c64 // other
          }
        }"""
    lines = run.fault("deadlock", body, threads=128).message.splitlines()
    assert "warps 0 to 1" in lines[1] and "barrier 0, where 64 of 128 threads are" in lines[1]
    assert "warp 2" in lines[2] and "barrier 5" in lines[2]
    assert "warp 3: exited" in lines[3]


@pytest.mark.parametrize(
    "instruction", ["nvvm.barrier0", "%x = nvvm.shfl.sync bfly %all, %tid, %c1, %c31 : i32 -> i32"]
)
def test_warp_wide_instruction_under_divergence(run, instruction):
    body = f"%some = arith.cmpi ult, %tid, %c40 : i32\nscf.if %some {{\n{instruction} // here\n}}"
    run.fault(r"lanes .* here \(in block \(0, 0, 0\), warp 1\)", body, threads=64)


@pytest.mark.parametrize("wanted", [232, 240])
def test_register_pool(run, wanted):
    out = np.zeros(384, np.int32)
    body = f"""
        %consumer = arith.cmpi uge, %tid, %c128 : i32
        scf.if %consumer {{
          nvvm.setmaxregister increase {wanted} // here
          put %c1, %out[%tid] : i32
        }} else {{
          nvvm.setmaxregister decrease 40
        }}"""
    if wanted == 240:
        run.fault("overdraw the block's pool", body, threads=384, out=out)
    else:
        run(body, threads=384, out=out)
        assert out.sum() == 256


def test_printf(run, capsys):
    preamble = r"""llvm.mlir.global internal constant @format("%3d: %.2f %#llx 100%%\n\00")
                   llvm.func @vprintf(!llvm.ptr, !llvm.ptr) -> i32"""
    body = """
        %two = arith.cmpi ult, %tid, %c2 : i32
        scf.if %two {
          %buffer = llvm.alloca %c1 x !llvm.struct<(i32, f64, i64)> : (i32) -> !llvm.ptr
          %second = llvm.getelementptr %buffer[0, 1] : (!llvm.ptr) -> !llvm.ptr, !llvm.struct<(i32, f64, i64)>
          %third = llvm.getelementptr %buffer[0, 2] : (!llvm.ptr) -> !llvm.ptr, !llvm.struct<(i32, f64, i64)>
          %double = arith.extf %x : f32 to f64
          %long = arith.extui %all : i32 to i64
          llvm.store %tid, %buffer : i32, !llvm.ptr
          llvm.store %double, %second : f64, !llvm.ptr
          llvm.store %long, %third : i64, !llvm.ptr
          %format = llvm.mlir.addressof @format : !llvm.ptr
          %n = llvm.call @vprintf(%format, %buffer) : (!llvm.ptr, !llvm.ptr) -> i32
        }"""
    run(body, preamble=preamble, x=0.5)
    assert capsys.readouterr().out == "  0: 0.50 0xffffffff 100%\n  1: 0.50 0xffffffff 100%\n"


def test_assertion_names_the_call_chain(run):
    preamble = r"""llvm.mlir.global internal constant @text("too big\00")
                   llvm.func @__assertfail(!llvm.ptr, !llvm.ptr, i32, !llvm.ptr, i32)"""
    body = """
        %bad = arith.cmpi eq, %block, %c2 : i32
        scf.if %bad {
          %text = llvm.mlir.addressof @text : !llvm.ptr
          llvm.call @__assertfail(%text, %text, %c1, %text, %c1) : (!llvm.ptr, !llvm.ptr, i32, !llvm.ptr, i32) -> ()
              loc(callsite("helper.py":3:5 at "kernel.py":9:1))
        }"""
    fault = run.fault(r"assertion failed: too big \(in block \(2, 0, 0\)", body, preamble=preamble, blocks=3)
    assert (str(fault.location), str(fault.location.caller)) == ("helper.py:3:5", "kernel.py:9:1")


def test_clusters_must_divide_the_grid(run):
    with pytest.raises(LaunchError, match="do not divide"):
        run("", blocks=3, cluster=2)
