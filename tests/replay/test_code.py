"""What counts as the same PTX, and which loop of the SASS is the hot one."""

import pytest

from benchmarks.replay import ptx
from benchmarks.replay.machine_code import hot_loop

PTX = """
// Generated
.extern .shared .align 1024 .b8 smem[];
.visible .entry add(
    .param .u64 add_param_0
)
{
    .reg .pred %p<3>;
    .reg .b32 %r<9>;
$L__tmp0:
    .loc 1 10 1
    ld.param.b32 %r1, [add_param_0];
    mov.u32 %r2, %clock;
$L__BB0_1:
    sub.s32 %r3, %r1, %r2;
    add.s32 %r1, %r3, 4;
    st.shared.b32 [smem+8], %r3;
    @%p1 bra $L__BB0_1;
    ret;
}
    .section .debug_macinfo { }
    .file 1 "a.py"
"""


@pytest.mark.parametrize(
    "edits",
    [
        {"%r3": "%r7", "%p1": "%p2", "%r<9>": "%r<12>"},
        {"BB0_1": "BB0_5", "$L__tmp0:": "", "smem": "shared_memory"},
        {"add(": "sum(", "add_param": "sum_param"},
        {"1 10 1": "2 99 7", "a.py": "//b.py", "Generated": "Made", "    ": "\t"},
    ],
)
def test_names_and_lines_are_no_change(edits):
    edited = PTX
    for old, new in edits.items():
        edited = edited.replace(old, new)
    assert ptx.normalized(edited) == ptx.normalized(PTX)
    assert list(ptx.diff(PTX, edited)) == []


@pytest.mark.parametrize(
    ("old", "new"), [("%r1, %r2", "%r2, %r1"), (", 4;", ", 8;"), ("smem+8", "smem+4"), ("%clock", "%smid"), ("@", "@!")]
)
def test_any_other_edit_is_one_line_of_the_diff(old, new):
    assert [line[0] for line in ptx.diff(PTX, PTX.replace(old, new), context=0)] == ["@", "-", "+"]


def test_a_new_register_does_not_spread_through_the_diff():
    edited = PTX.replace("    mov.u32", "    mov.b32 %r8, 0;\n    mov.u32")
    assert list(ptx.diff(PTX, edited, context=0))[1:] == ["+mov.b32 %r1, 0;"]


def sass(*lines):
    return "".join(f"{line}\n" if line[0] == "." else f"    /*{at:04x}*/  {line} ;\n" for at, line in enumerate(lines))


def test_the_hot_loop_is_the_one_that_multiplies():
    wait = ["SYNCS.PHASECHK.TRYWAIT P0", "@!P0 BRA `(.L_x_4)", ".L_x_3:"]
    inner = [".L_x_2:", *wait, "HGMMA R0", "@P1 BRA `(.L_x_2)"]
    retry = [".L_x_4:", "SYNCS.PHASECHK.TRYWAIT P0", "@!P0 BRA `(.L_x_4)", "BRA `(.L_x_3)"]
    producer = [".L_x_0:", *["IADD R1"] * 99, "@P2 BRA `(.L_x_0)"]
    assert (
        hot_loop(sass(*producer, ".L_x_1:", "MOV R0", *inner, *["STG R0"] * 50, "@P3 BRA `(.L_x_1)", "EXIT", *retry))
        == 7
    )


def test_with_no_loop_the_whole_kernel_counts():
    assert hot_loop(sass("LDG R0", "@P0 EXIT", "STG R0", "EXIT", ".L_x_0:", "BRA `(.L_x_0)", "NOP")) == 5
