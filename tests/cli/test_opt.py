"""`tilec-opt`, as it is used from a shell."""

import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tilec.cli.opt import main
from tilec.cli.opt_flags import parse_flags

ROOT = Path(__file__).parents[2]
SOFTMAX = f"{ROOT}/examples/softmax.py:softmax_kernel"
SIGNATURE = "*fp32:16, *fp32:16, i32:16, i32, 931"
MATMUL = (
    f"{ROOT}/examples/matmul.py:matmul_kernel",
    "-s",
    "*fp16:16, " * 3 + "i32:16, " * 4 + "1, i32:16, 1, 64, 64, 64",
)
MODULE = """func.func @twice(%out: !tile.ptr<i32>, %x: i32) attributes {tile.kernel} {
  %a = arith.muli %x, %x : i32
  %b = arith.muli %x, %x : i32
  %sum = arith.addi %a, %b : i32
  %always = arith.constant true
  "tile.store"(%out, %always, %sum) : (!tile.ptr<i32>, i1, i32) -> ()
  return
}
"""


@pytest.fixture
def opt(capsys, monkeypatch):
    def run(*arguments, stdin=MODULE, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode("latin-1"))))
        found, printed = main(arguments), capsys.readouterr()
        assert found == status and "Traceback" not in printed.err, printed.err
        return printed

    return run


def test_output_reads_back(opt):
    printed = opt().out
    assert printed.count("arith.muli") == 2 and opt("-", stdin=printed).out == printed


@pytest.mark.parametrize("flag", ["--simplify", "-cse", "--pass-pipeline=builtin.module(func.func(cse))"])
def test_tile_and_upstream_passes(opt, flag):
    assert opt(flag).out.count("arith.muli") == 1


def test_passes_keep_their_order_and_their_options():
    flags = parse_flags(["--cse", "--pass-pipeline", "a, b{x=1,2},f.f(c,d)", "in.mlir", "--ef=p=1 q=2", "-o", "out"])
    assert flags.passes == ["cse", "a", "b{x=1,2}", "f.f(c,d)", "ef{p=1 q=2}"]
    assert (flags.input, flags.output) == ("in.mlir", "out")


def test_printing_and_timing(opt):
    messages = opt("--simplify", "--cse", "--mlir-print-ir-after-all", "--timing").err
    assert messages.index("IR Dump After simplify") < messages.index("IR Dump After cse") < messages.index("ms  cse")
    assert opt("--simplify", "--cse", "--print-ir-after=cse").err.count("IR Dump") == 1
    assert "no pass named cse ran" in opt("--simplify", "--print-ir-after=cse").err


def test_listing_passes(opt, monkeypatch):
    assert "--lower-to-nvvm" in opt("--list-passes").out
    monkeypatch.setenv("TILEC_TARGET", "sm_80")
    assert "The pipeline for sm_80" in opt("--list-passes").out


def test_option_flags_reach_the_module(opt):
    assert 'tile.options = {num_warps = 8, target = "sm_80", tma = false}' in (
        opt("--num-warps", "8", "--no-tma", "--target=sm_80").out
    )


def test_split_input_goes_on_after_an_error_and_keeps_line_numbers(opt):
    printed = opt("--split-input-file", stdin="// -----\n".join([MODULE, "oops\n", MODULE]), status=1)
    assert printed.out.count("@twice") == printed.out.count("// -----") == 2
    assert printed.err.startswith("<stdin>:10:1: error:")


@pytest.mark.parametrize("stage, mark", [("tile", "tile.reduce"), ("llvm", "ptx_kernel"), ("sass", "MUFU.EX2")])
def test_a_python_kernel_to_a_stage(opt, stage, mark):
    assert mark in opt(SOFTMAX, "--signature", SIGNATURE, "-D", "BLOCK=1024", f"--emit={stage}").out


def test_each_stage_of_mlir_compiles_on(opt, tmp_path):
    lowered = opt("--emit=nvvm", "--target=sm_80").out
    assert ".target sm_80" in opt("--emit=ptx", stdin=lowered).out
    opt("--emit=cubin", "-o", str(tmp_path / "cubin"), stdin=lowered)
    assert (tmp_path / "cubin").read_bytes().startswith(b"\x7fELF")


def test_the_pipeline_goes_on_from_where_printed_ir_left_it(opt):
    dumps = re.split(r"// -----// IR Dump.*\n", opt(*MATMUL, "--emit=nvvm", "--print-ir-after-all").err)[1:]
    assert len({opt("--emit=nvvm", stdin=dump).out.count("llvm.inline_asm") for dump in dumps[::3]}) == 1


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--insert-barriers"], "insert-barriers needs no tile.dot to be left, which map-tensor-cores sees to"),
        (["--convert-scf-to-cf"], "convert-scf-to-cf does not suit tile IR"),
        (["--assign-layouts", "--allocate-shared", "--lower-to-nvvm", "--simplify"], "this is lowered"),
    ],
)
def test_a_pass_out_of_place_is_not_a_fault_of_ours(opt, flags, message):
    kernel = (SOFTMAX, "-s", SIGNATURE + ", 1024") if len(flags) > 1 else MATMUL
    assert message in opt(*kernel, *flags, status=1).err


def test_every_form_of_signature(opt, tmp_path):
    (tmp_path / "forms.py").write_text(
        "import tilec, tilec.language as tl\n"
        "@tilec.jit\n"
        "def helper(x):\n"
        "    return tl.abs(x)\n"
        "@tilec.jit\n"
        "def kernel(out, pair, one, absent, F: tl.constexpr, T: tl.constexpr, SHAPE: tl.constexpr, **META):\n"
        "    tl.static_assert(absent is None and META['MODE'] == 'a,b' and SHAPE[0] * SHAPE[1] == -3.0)\n"
        "    tl.store(out, F(pair[0] + pair[1] + one).to(T))\n"
    )
    signature = "*bf16:8, (u64:4, fp32), i32:1, None, helper, T=tl.float16, MODE='a,b', SHAPE=(0x2, -1.5)"
    printed = opt(f"{tmp_path}/forms.py:kernel", "-s", signature).out
    assert all(text in printed for text in ("ptr<bf16> {tile.divisibility = 8", "i64 {tile.divisibility = 4", "absf"))
    assert "%pair_1: f32" in printed and "%one" not in printed and "to f16" in printed


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["absent.mlir"], "absent.mlir: No such file"),
        (["--no-such-pass"], "cannot run 'no-such-pass'"),
        (["--pass-pipeline=cse)"], "line 1, column 4: this ')' matches no bracket"),
        (["--pass-pipeline=cse{)"], "line 1, column 5: this ')' matches no bracket"),
        (["--pass-pipeline=cse,\nfunc.func(cse"], "line 2, column 10: this '(' is never closed"),
        (["--pass-pipeline=" + "builtin.module(" * 2000 + ")" * 2000], "nest at most 16 deep"),
        (["--pass-pipeline=cse,\udcff"], "column 5: unexpected character"),
        (["--simplify=hard"], "simplify takes no options"),
        (["--verify-each-run", "--seed=-1", "--cse"], "--seed cannot be negative"),
        (["--verify-each-run"], "no pass ran"),
        (["--verify-each-run", "--grid=0", "--cse"], "changes no array"),
        ([SOFTMAX.rpartition(":")[0]], "softmax.py:KERNEL; its kernels are: softmax_kernel"),
        ([SOFTMAX.replace("softmax.py", "add.py")], "its kernels are: add_kernel"),
        (["--num-warps=3"], "num_warps must be"),
        (["-s", "i32"], "goes with a Python kernel"),
        (["absent.py:kernel"], "there is no file absent.py"),
        ([SOFTMAX + "s"], "its kernels are: softmax_kernel"),
        ([SOFTMAX, "-s", SIGNATURE], "missing 1 required positional argument: 'BLOCK'"),
        ([SOFTMAX, "-s", "*fp32,, i32"], "*fp32,, i32\n          ^"),
        ([SOFTMAX, "-s", "*float"], "there is no type 'float'"),
        ([SOFTMAX, "-s", "i32:3"], "must be 1, 2, 4, 8 or 16"),
        ([SOFTMAX, "-s", SIGNATURE + ", i32:16"], "BLOCK is a constexpr"),
        ([SOFTMAX, "-s", SIGNATURE + ", -4"], "softmax.py:11:"),
    ],
)
def test_bad_arguments(opt, arguments, message):
    assert message in opt(*arguments, status=1).err


@pytest.mark.parametrize("text", ["", "\xff\x00", MODULE[:90], MODULE.replace("tile.store", "tile.stow"), "(" * 9999])
def test_bad_input(opt, text):
    assert "error: " in opt("--simplify", stdin=text, status=1).err


def test_a_python_file_that_fails(opt, tmp_path):
    (tmp_path / "broken.py").write_text("size = 4\nsize /= 0\n")
    assert (
        "broken.py:2:1: error: running the file raised ZeroDivisionError"
        in opt(f"{tmp_path}/broken.py:k", status=1).err
    )


def test_as_a_module():
    command = [sys.executable, "-m", "tilec.cli.opt", "--cse"]
    done = subprocess.run(command, cwd=ROOT, input=MODULE, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("arith.muli"), done.stderr) == (0, 1, "")
