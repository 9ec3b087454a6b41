"""The IR that people see: it has their names, it reads back, and mistakes in it are found where they are."""

import re
from pathlib import Path

import numpy as np
import pytest
from mlir import ir

import tilec
import tilec.language as tl
from tilec.backend.pass_manager import remaining_passes, run_passes
from tilec.cli.opt import main
from tilec.errors import CompilationError
from tilec.ir.context import ir_scope
from tilec.ir.printer import readable
from tilec.ir.verify import parse_module, verify

KERNELS = Path(__file__).parents[1] / "passes" / "kernels.py"
ATTENTION = (f"{KERNELS}:attention", "-s", "*fp16:16, *fp16:16, *fp16:16, *fp32:16")
COUNT = """\
func.func @count(%out: !tile.ptr<i32>) attributes {tile.kernel} {
  %true = arith.constant true
  %größe = tile.arange : tensor<8xi32>
  %base = tile.splat %out : !tile.ptr<i32> -> tensor<8x!tile.ptr<i32>>
  %at = tile.addptr %base, %größe : tensor<8x!tile.ptr<i32>>, tensor<8xi32> -> tensor<8x!tile.ptr<i32>>
  %mask = tile.splat %true : i1 -> tensor<8xi1>
  tile.assert %mask {message = "é \\"tile.load\\"(%a) // tile.splat %a.b#1 {x = 1 : i64}"} : tensor<8xi1>
  tile.store %at, %mask, %größe : tensor<8x!tile.ptr<i32>>, tensor<8xi1>, tensor<8xi32>
  return
}
"""


@tilec.jit
def halved(tile):
    doubled = tile + tile
    quarter = doubled * 0.25
    return quarter


@tilec.jit
def named(source, pair, count):
    größe = tl.arange(0, 8)
    keep = größe < count
    total, cst = tl.zeros((8,), tl.float32), tl.load(source + größe, keep)
    for trip in range(count):
        half = halved(cst)
        total += half * trip
        total_1 = total + 1
        cst = total_1 * 0.5
    largest, where = tl.max(total, 0, return_indices=True)
    left = count
    while left > 3:
        left -= 2
    tl.store(pair[0] + where, largest + pair[1] + left)


def frontend_text():
    return named.warmup(tl.float32, (np.zeros(8, np.float32), 2.0), 8).asm["tile"]


def reprinted(text, **options):
    with ir_scope():
        verify(module := parse_module(text, "input.mlir"))
        return readable(module, **options)


@pytest.fixture
def opt(tmp_path, capsys):
    def run(*arguments, text=None, status=0):
        if text is not None:
            (tmp_path / "input.mlir").write_text(text, encoding="utf-8")
            arguments = (str(tmp_path / "input.mlir"), *arguments)
        found, printed = main(arguments), capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


def test_values_have_the_kernels_names():
    text = reprinted(frontend_text())
    for expected in (
        r"%source: !tile.ptr<f32> \{tile.divisibility = 16\}",
        r'%pair_1: f32 \{tile.name = "pair\[1\]"\}',
        r"%größe = tile.arange : tensor<8xi32>",
        r"%keep = arith.cmpi slt, %größe,",
        r"%total_2, %cst_\d = scf.for %trip = .* iter_args\(%total_3 = %total, %cst_\d = %cst_\d\)",
        r"%doubled = arith.addf",
        r"%half = arith.mulf %doubled",
        r"%total_1 = arith.addf %total_4",
        r"%largest = tile.reduce %total_2 \{axis = 0, combiner = @\w+\} : tensor<8xf32> -> f32",
        r"%left, %\w+ = scf.while \(%left_1 = %count",
    ):
        assert re.search(expected, text), f"{expected}\n{text}"
    assert not re.search(r'SegmentSizes|"tile\.|loc\(|: i64[,}]', text)


def test_the_stored_stages_are_plain_mlir():
    stages = named.warmup(tl.float32, (np.zeros(8, np.float32), 2.0), 8).asm
    with ir_scope():
        assert all(ir.Module.parse(stages[stage]).operation.verify() for stage in ("tile", "nvvm"))


@pytest.mark.parametrize("kernel", ["named", "attention@sm_90a", "attention@sm_80"])
def test_every_stage_reads_back(opt, kernel):
    def check(name, module, seconds):
        if (body := str(module.body.operations[0])) not in seen:
            seen.add(body)
            for locations in (False, True):
                text = readable(module, locations=locations)
                assert reprinted(text, locations=locations) == text, name
            assert len(re.search("^module.*", text, re.MULTILINE)[0]) <= 120

    seen = set()
    target = kernel.partition("@")[2]
    start = opt(*ATTENTION, f"--target={target}", "--print-debuginfo") if target else frontend_text()
    with ir_scope():
        run_passes(module := parse_module(start), remaining_passes(module), after_pass=check)
    assert len(seen) > 3


@pytest.mark.parametrize("flags", [[], ["--up-to=assign-layouts"], ["--emit=nvvm"], ["--mlir-print-op-generic"]])
def test_what_is_read_back_gives_the_same_ptx(opt, flags):
    def instructions(ptx):
        return [line for line in re.sub(r"//.*", "", ptx).split("\n") if re.match(r"\s+[^.\s].*;", line)]

    text = opt(*ATTENTION, *flags)
    assert ('"arith.constant"' in text) == ("--mlir-print-op-generic" in flags)
    assert instructions(opt("--emit=ptx", text=text)) == instructions(opt(*ATTENTION, "--emit=ptx")) != []


def test_long_attributes_go_last_and_keep_their_values():
    words = " ".join(f'wörd\\"{number}\\\\' for number in range(40))
    nested = "[" + ", ".join(f'{{at = [{number}, "a, b"], sizes = array<i64: 1, 2>}}' for number in range(9)) + "]"
    text = f'module attributes {{tile.nested = {{inner = {nested}}}, tile.words = "{words}"}} {{\n{COUNT}}}'
    printed = reprinted(text)
    assert printed.startswith("module {\n") and max(map(len, printed.split("\n"))) <= 120
    with ir_scope():
        before, after = (dict(parse_module(each).operation.attributes.items()) for each in (text, printed))
        assert before == after


def test_it_launches_with_its_names_and_its_strings():
    assert "".join(f"  {line}\n" for line in COUNT.splitlines()) in reprinted(COUNT)
    tilec.from_ir(COUNT)[(1,)](out=(out := np.zeros(8, np.int32)))
    assert out.tolist() == list(range(8))


def test_comments_crlf_and_a_bom_change_nothing():
    untidy = COUNT.replace("%base, ", '%base, // tile.load "%x\n    ').replace("\n", " // } attributes {\r\n")
    assert reprinted("\ufeff" + untidy) == reprinted(COUNT)


@pytest.mark.parametrize(
    ("old", "new", "at", "message"),
    [
        ("%mask, %größe", "%mask, %länge", "%länge", "undeclared SSA value"),
        ("%größe : tensor<8x!tile.ptr<i32>>, tensor<8xi32>", "%größe : tensor<8x!tile.ptr<i32>>, oops", "oops", "type"),
        ("tile.addptr", "tile.adptr", "tile.adptr", "is unknown"),
        ("tile.arange :", "tile.arange {step = 2} :", "tile.arange", "no attribute 'step'"),
        ("%true : i1", "%true : i8", "%true : i8", "expects different type"),
    ],
)
def test_a_mistake_is_found_in_the_users_text(old, new, at, message):
    text = COUNT.replace(old, new)
    with pytest.raises(CompilationError, match=message) as raised:
        reprinted(text)
    where = raised.value.location
    assert text.split("\n")[where.line - 1][where.column - 1 :].lstrip().startswith(at)


def test_any_valid_mlir_goes_through(opt):
    text = """
    #map = affine_map<(d) -> (d + 1)>
    llvm.mlir.global constant @bytes("\\FF\\00")
    func.func private @declared(vector<4xf32>)
    func.func @first(%m: memref<?xf32>, %i: index) -> (index, index) {
      %a = affine.apply #map(%i)
      %b = affine.apply #map(%i)
      affine.if affine_set<(d) : (d - 1 >= 0)>(%i) { %x = affine.load %m[%i] : memref<?xf32> }
      return %a, %b : index, index
    }"""
    printed = opt("--cse", text=text)
    assert printed.count("affine.apply") == 1 and "tile" not in printed and opt(text=printed) == printed
    assert "one function marked tile.kernel" in opt("--simplify", text=text, status=1)
    assert opt(text=COUNT + COUNT.replace("@count", "@again")).count("tile.store %at") == 2


def test_the_dumps_are_readable(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_DUMP_DIR", str(tmp_path))
    assert tilec.jit(named.fn).warmup(tl.float32, (np.zeros(8, np.float32), 2.0), 8).asm["nvvm"]
    for pattern in ("*/named.tile.mlir", "*/*-assign-layouts.mlir"):
        text = next(tmp_path.glob(pattern)).read_text(encoding="utf-8")
        assert "scf.for %trip" in text and "%keep = " in text and "loc(" not in text
