"""From NVVM to PTX, on modules written by hand. What would end the process must raise instead."""

import re

import pytest
from mlir.dialects._llvm_enum_gen import AtomicBinOp, AtomicOrdering  # Not the ops' classes, which a compile lacks.

import tilec
from tilec.backend import llvm, toolkit
from tilec.backend.lowering import emitter
from tilec.ir.context import ir_scope
from tilec.ir.verify import parse_module
from tilec.options import Options


def translate(body, declarations="", **options):
    """`body` computes %y from %x and %n."""
    text = f"""{declarations}
    llvm.func @kernel(%out: !llvm.ptr<1>, %x: f32, %n: i32) attributes {{nvvm.kernel, nvvm.reqntid = array<i32: 32>}} {{
      {body}
      llvm.store %y, %out : f32, !llvm.ptr<1>
      llvm.return
    }}"""
    with ir_scope():
        return llvm.translate(parse_module(text, "naïve.mlir"), Options(**options))


def to_ptx(body, declarations="", **options):
    ptx = llvm.emit_ptx(translate(body, declarations, **options), Options(**options))
    assert toolkit.assemble(ptx, Options(**options).target).image
    return ptx


def inline_ptx(text, constraints, kind="f32"):
    return f'%y = llvm.inline_asm "{text}", "{constraints}" %x : (f32) -> {kind}'


def test_cells_become_registers_and_loops_stay_rolled():
    ptx = to_ptx("""
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      %four = arith.constant 4 : i32
      %cell = llvm.alloca %one x f32 : (i32) -> !llvm.ptr
      llvm.store %x, %cell : f32, !llvm.ptr
      scf.for %i = %zero to %four step %one : i32 {
        %old = llvm.load %cell : !llvm.ptr -> f32
        %new = arith.mulf %old, %old : f32
        llvm.store %new, %cell : f32, !llvm.ptr
      }
      %y = llvm.load %cell : !llvm.ptr -> f32""")
    assert ".local" not in ptx and ptx.count("mul.rn.f32") == 1


def test_shared_pointers_have_32_bits():
    ptx = to_ptx(
        """%base = llvm.mlir.addressof @shared : !llvm.ptr<3>
        %at = llvm.getelementptr %base[%n] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, f32
        %y = llvm.load %at : !llvm.ptr<3> -> f32""",
        "llvm.mlir.global external @shared() {addr_space = 3 : i32} : !llvm.array<0 x i8>",
    )
    assert re.search(r"ld\.shared\.\w+\s+%r\d+, \[%r\d+\]", ptx)


def test_line_numbers_reach_the_ptx():
    ptx = to_ptx('%y = arith.mulf %x, %x : f32 loc("user.py":41:5)')
    number = re.search(r'\.file\s+(\d+) "user.py"', ptx)[1]
    assert re.search(rf"\.loc\s+{number} 41 5", ptx) and "debug" not in re.search(r"\.target.*", ptx)[0]


def test_warp_wide_inline_ptx_is_convergent():
    calls = translate(f"""
      llvm.inline_asm has_side_effects "bar.sync 0;", "" : () -> ()
      %s = llvm.inline_asm "shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=f,f" %x : (f32) -> f32
      {inline_ptx("neg.f32 $0, $1;", "=f,f")}""")
    assert ["convergent" in line for line in calls.splitlines() if " asm " in line] == [True, True, False]


@pytest.mark.parametrize("fusion", [True, False])
def test_fusion(fusion):
    body = "%p = arith.mulf %x, %x fastmath<contract> : f32\n%y = arith.addf %p, %x fastmath<contract> : f32"
    assert ("fma.rn" in to_ptx(body, enable_fp_fusion=fusion)) == fusion


def test_maxnreg():
    assert ".maxnreg 255" in to_ptx("%y = arith.negf %x : f32", maxnreg=256)


def test_libdevice_is_inlined_and_keeps_subnormals():
    ptx = to_ptx("%y = llvm.call @__nv_tanhf(%x) : (f32) -> f32", "llvm.func @__nv_tanhf(f32) -> f32")
    assert ".func" not in ptx and "fma.rn.f32" in ptx


def test_a_function_that_libdevice_lacks():
    with pytest.raises(tilec.CompilationError, match="__nv_nothing, which libdevice does not define"):
        to_ptx("%y = llvm.call @__nv_nothing(%x) : (f32) -> f32", "llvm.func @__nv_nothing(f32) -> f32")


@pytest.mark.parametrize(
    "body, message",
    [
        ("%y = math.sin %x : f32", "no instruction for llvm.sin"),
        ("%y = math.erf %x : f32", "'math.erf' was not lowered"),
        ('%y = llvm.call_intrinsic "llvm.log"(%x) : (f32) -> f32', "no intrinsic llvm.log"),
        ("nvvm.wgmma.fence.aligned\n%y = arith.negf %x : f32", "sm_80 has no instruction for llvm.nvvm.wgmma"),
        ('%y = llvm.atomicrmw fadd %out, %x syncscope("gpu") monotonic : !llvm.ptr<1>, f32', "no memory scope 'gpu'"),
        (inline_ptx("mov.b32 $0, $1;", "=z,f"), "'=z' is not a constraint"),
        (inline_ptx("mov.b32 $0, $1;", "=f"), "1 outputs and 0 inputs"),
        (inline_ptx("mov.b32 $0, $1;", "f,=f"), "outputs must come before"),
        (inline_ptx("mov.b32 $0, $2;", "=f,f"), r"\$2 is none of the 2 operands"),
        (inline_ptx("mov.b32 $0, $x;", "=f,f"), r"write \$\$"),
        (inline_ptx("mov.b32 $0, $1;", "=f,n"), "needs a constant"),
        (inline_ptx("mov.b32 $0, $1;", "=h,f", "vector<4xi8>").replace("%y", "%y = arith.negf %x : f32\n%v"), "narrow"),
        (inline_ptx("mov.b32 $0, $1;", "=f,4"), "must be that of an output"),
    ],
)
def test_what_llvm_cannot_take_is_an_exception(body, message):
    with pytest.raises(tilec.CompilationError, match=message):
        to_ptx(body, target="sm_80")


def test_atomics_are_numbered_as_the_llvm_dialect_numbers_them():
    for name, number in emitter.ORDERINGS.items():
        assert AtomicOrdering(number).name == name.replace("relaxed", "monotonic")
    for name, number in emitter._ATOMIC_OPERATORS.items():
        assert AtomicBinOp(number).name == name
