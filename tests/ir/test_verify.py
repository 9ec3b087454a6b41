"""Each rule of the verifier, broken once; and text that must not reach MLIR's parser."""

import pytest

from tests.mutations import mutations
from tilec.errors import CompilationError
from tilec.ir import builder
from tilec.ir.context import ir_scope
from tilec.ir.declare import MAX_MIXED
from tilec.ir.module import FORMAT_VERSION, kernel_of
from tilec.ir.parse import MAX_NESTING
from tilec.ir.traverse import body_of, terminator
from tilec.ir.verify import parse_module, verify

ROW = "tensor<8xi32>"
ONE_OF_16 = "array<i32: 1" + ", 0" * (MAX_MIXED - 1) + ">"
SUM = (
    f'%s = "tile.reduce"(%row) {{axis = 0, combiner = @add, operandSegmentSizes = {ONE_OF_16}, '
    f"resultSegmentSizes = {ONE_OF_16}}} : ({ROW}) -> i32"
)


def module_text(body="", combiner="", header=""):
    """The body is on line 4 and the combiner's on line 8."""
    return f"""module attributes {{{header}}} {{
  func.func @kernel(%p: !tile.ptr<i32>, %n: i32, %flag: i1) attributes {{tile.kernel}} {{
    %row = "tile.arange"() : () -> {ROW}
    {body}
    return
  }}
  func.func private @add(%a: i32, %b: i32) -> i32 {{
    {combiner}
    %sum = arith.addi %a, %b : i32
    return %sum : i32
  }}
}}"""


def check(text):
    with ir_scope():
        verify(parse_module(text, "input.mlir"))


def fault_of(text):
    with pytest.raises(CompilationError) as caught:
        check(text)
    return caught.value


def test_windows_text_reads_like_clean_text():
    text = module_text(SUM, combiner="%t = arith.constant true scf.if %t {}")
    with ir_scope():
        clean, windows = parse_module(text), parse_module("\ufeff" + text.replace("\n", "\r\n"))
        verify(windows)
        assert windows.operation.get_asm(enable_debug_info=True) == clean.operation.get_asm(enable_debug_info=True)


@pytest.mark.parametrize(
    "body, message",
    [
        ("%x = arith.addi %n, %missing : i32", "undeclared SSA value"),
        ('%x = "tile.nonsense"() : () -> i32', "tile.nonsense"),
        ('%x = "tile.program_id"() : () -> i32', "axis"),
        ('%x = "tile.program_id"() {axis = 3} : () -> i32', "the axis must be 0, 1 or 2"),
        ('%x = "tile.program_id"() {axis = true} : () -> i32', "'axis' must be an integer"),
        *(
            (
                f"%x = tile.gather %row, %row {{axis = 0, tile.window = {window}}} : {ROW}, {ROW} -> {ROW}",
                "tile.window must be a shape that divides",
            )
            for window in ("array<i64: 0>", "array<i64: 3>", "array<i64: 1, 1>", "2")
        ),
        (f'%x = "tile.arange"() {{strat = 1}} : () -> {ROW}', "no attribute 'strat'"),
        (f'%x = "tile.arange"() {{start = "1"}} : () -> {ROW}', "'start' must be an integer"),
        ('"tile.store"(%p, %flag, %n) {cache = "xx"} : (!tile.ptr<i32>, i1, i32) -> ()', "one of '', 'wb'"),
        ('"tile.store"(%p, %flag) : (!tile.ptr<i32>, i1) -> ()', "operands"),
        (f'%x = "tile.reshape"(%row) : ({ROW}) -> tensor<9xi32>', "sizes must agree"),
        (f'%x = "tile.permute"(%row) {{order = array<i32: 0>}} : ({ROW}) -> {ROW}', "array<i64>"),
        (SUM.replace("@add", "@other"), "no function @other"),
        (SUM.replace("@add", "@add::@inner"), "must be a symbol"),
        (SUM.replace("@add", "@kernel"), "the combiner must be"),
        ("%x = arith.ceildivsi %n, %n : i32", "does not support this op"),
        ("%x = arith.constant 1 : i24", "i24 is not supported"),
        ("%x = arith.constant 1 : index", "index is not supported"),
        ("%x = arith.constant dense<1> : vector<4xi32>", "is not supported"),
        ('%x = "tile.ptr_cast"(%p) : (!tile.ptr<i32>) -> !tile.ptr<tensor<2xi32>>', "is not supported"),
        ('%x = "tile.arange"() : () -> tensor<?xi32>', "static, positive"),
        ('%x = "tile.arange"() : () -> tensor<0xi32>', "static, positive"),
        ('%x = "tile.arange"() : () -> tensor<*xi32>', "tensor"),
        ('%x = "tile.splat"(%n) : (i32) -> tensor<i32>', "static, positive"),
        ('%x = "tile.splat"(%n) : (i32) -> tensor<2048x1024xi32>', "over 1048576 elements"),
        ('%x = "tile.arange"() : () -> tensor<8xi32, "blocked">', "not #tile.registers"),
        ('%x = "tile.arange"() : () -> tensor<8xi32, #tile.registers<"(">>', "layout"),
        ("%x = arith.constant dense<[1, 2]> : tensor<2xi32>", "one value everywhere"),
        ("%s = arith.constant -1 : i32 scf.for %i = %n to %n step %s : i32 {}", "step"),
        ("%x = arith.constant 1.0 : f32 %y = arith.truncf %x downward : f32 to f16", "nearest even"),
    ],
)
def test_a_bad_op_is_reported_at_its_line(body, message):
    fault = fault_of(module_text(body))
    assert message in fault.message
    assert (fault.location.file, fault.location.line) == ("input.mlir", 4) and body in str(fault)


@pytest.mark.parametrize(
    "combiner, message",
    [
        ('"tile.barrier"() : () -> ()', "must be pure"),
        (f'%x = "tile.arange"() : () -> {ROW}', "scalars only"),
        ("scf.for %i = %a to %b step %a : i32 {}", "cannot hold a loop"),
    ],
)
def test_a_combiner_is_a_pure_scalar_function(combiner, message):
    fault = fault_of(module_text(SUM, combiner))
    assert message in fault.message and fault.location.line == 8


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "holds 0"),
        (module_text().replace("-> i32 {", "-> i32 attributes {tile.kernel} {"), "holds 2"),
        (module_text(header=f"tile.version = {FORMAT_VERSION + 1}"), f"reads up to {FORMAT_VERSION}"),
        (module_text(header='tile.version = "1"'), "must be an integer"),
        (module_text(header="tile.options = 4"), "must be a dictionary"),
        (module_text(header='tile.remarks = ["x"]'), "tile.remarks must list"),
        (module_text().replace("ptr<i32>", "ptr<true>"), "must point to a type"),
        (module_text(header="tile.options = {num_warps = 3}"), "num_warps"),
        (module_text(header="tile.options = {warps = 4}"), "unknown option"),
        (module_text(header="tile.options = {warps = 4}") + " loc(unknown)", "unknown option"),
        (module_text().replace("%n: i32", "%n: i32 {tile.divisibility = 12}"), "power of two"),
        (module_text().replace("%n: i32", "%n: tensor<4xi32>"), "must be scalars"),
        ("func.func private @k() attributes {tile.kernel}", "must have a body"),
        ("func.func @k(%x: i32) -> i32 attributes {tile.kernel} { return %x : i32 }", "returns nothing"),
    ],
)
def test_a_bad_module(text, message):
    fault = fault_of(text)
    assert message in fault.message and fault.location.file == "input.mlir"


def test_a_list_longer_than_irdl_can_hold():
    with ir_scope():
        module = parse_module(module_text())
        body = body_of(kernel_of(module))
        with builder.before(terminator(body)):
            builder.create("tile.print", [body.arguments[1]] * (MAX_MIXED + 1), prefix="")
        with pytest.raises(CompilationError, match=f"has {MAX_MIXED + 1} operands, and may have up to {MAX_MIXED}"):
            verify(module)


def test_a_lowered_module_gets_only_mlirs_rules():
    check("llvm.func @k(%x: i24) { llvm.return }")
    assert "return" in fault_of("llvm.func @k() -> i32 { llvm.return }").message


def chain(link, count):
    return "#a0 = 1\n" + "".join(f"#a{i + 1} = {link.replace('#', f'#a{i}')}\n" for i in range(count))


@pytest.mark.parametrize(
    "text, message",
    [
        pytest.param("module {" * 50_000, f"more than {MAX_NESTING} deep", id="regions"),
        pytest.param("#a = " + "[" * 50_000, f"more than {MAX_NESTING} deep", id="arrays"),
        pytest.param("!t = " + "tuple<() -> " * 50_000, f"more than {MAX_NESTING} deep", id="types"),
        pytest.param(chain("[#]", 50_000), f"more than {MAX_NESTING} deep", id="aliases"),
        pytest.param(chain("[#, #]", 60), "aliases expand", id="doubling"),
        pytest.param("#a = affine_map<(d) -> (" + "- " * 50_000 + "d)>", "affine", id="negations"),
        pytest.param('"' + '\\"' * 300_000, "in string literal", id="quotes"),
        pytest.param("module {\0}", "not UTF-8", id="binary"),
        pytest.param("// \udc80", "not UTF-8", id="surrogate"),
        pytest.param(module_text().replace("<i32>,", "<i32>.,"), "three consecutive dots", id="recovered"),
        pytest.param('#a = loc("\\ff":1:1)', "not UTF-8", id="escapes"),
        pytest.param("#a = " + "9" * 300_000, "at most 1024 characters", id="number"),
        pytest.param("!t = tensor<" + "1x" * 200_000 + "i32>", "at most 1024 characters", id="shape"),
        pytest.param(module_text("%x = arith.addi %y#4000000000, %n : i32"), "below 65536", id="result"),
    ],
)
def test_text_that_would_end_the_process(text, message):
    fault = fault_of(text)
    assert message in fault.message and fault.location.file == "input.mlir"


def test_brackets_in_strings_and_comments_do_not_count():
    noise = "(" * (MAX_NESTING + 1)
    check(module_text(f'"tile.assert"(%flag) {{message = "\\"{noise}"}} : (i1) -> () // {noise}'))


def test_damaged_text_is_read_or_located():
    for text in mutations([module_text(SUM, header="tile.options = {num_warps = 8}")], 300):
        try:
            check(text)
        except CompilationError as fault:
            assert fault.location.file == "input.mlir" and "\x1b" not in str(fault), text
