"""`breakpoint()`, `print` and the search for NaN, in the interpreter."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tilec
import tilec.language as tl

SCRIPT = '''\
import numpy as np, tilec, tilec.language as tl

@tilec.jit
def doubled(tile):
    """Twice it."""
    twice = tile * 2
    return twice

@tilec.jit
def kernel(out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    pair = (i.to(tl.uint8) - 1, "text")
    if tl.program_id(0) == 1:
        breakpoint()
    total = i * 0
    for trip in range(n):
        total += doubled(i + trip)
    tl.store(out + i, total)

out = np.zeros(4, np.int32)
kernel[(2,)](out, 2, BLOCK=4)
print("result", out)
'''


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")


def debugged(tmp_path, commands, script=SCRIPT):
    (tmp_path / "script.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(tilec.__file__).parents[1]), *sys.path])}
    environment.pop("PYTHONBREAKPOINT", None)
    typed = "\n".join(commands.split("; ")) + "\n"
    command = [sys.executable, "script.py"]
    return subprocess.run(
        command, cwd=tmp_path, env=environment, input=typed, capture_output=True, text=True, timeout=60
    )


def stops(output):
    found = re.findall(r"> \S+script\.py\((\d+)\)(\w+)\(\)", output)
    return [(int(line), name) for line, name in found if line != "14"]  # From 3.13 on, pdb stops on the call's line.


def test_stepping_through_a_loop_and_into_a_helper(tmp_path):
    done = debugged(tmp_path, "until 15; p i, BLOCK, program_id, pair; n; n; s; s; n; p twice; up; p trip; down; c")
    assert (
        "(array([0, 1, 2, 3], dtype=int32), 4, (1, 0, 0), (array([255,   0,   1,   2], dtype=uint8), 'text'))"
        in done.stdout
    )
    assert [line for line, name in stops(done.stdout) if name == "doubled"][:2] == [3, 6]
    assert "tilec/" not in done.stdout
    assert done.stdout.endswith("result [ 2  6 10 14]\n"), done.stderr


def test_stepping_into_a_helper_of_one_line(tmp_path):
    script = re.sub(r"(?s)def doubled.*return twice", "def doubled(tile): return tile * 2\n\n\n", SCRIPT)
    done = debugged(tmp_path, "until 15; n; n; s; s; p tile; c", script)
    assert (4, "doubled") in stops(done.stdout) and "array([0, 1, 2, 3], dtype=int32)" in done.stdout


def test_next_follows_the_lines_as_python_would(tmp_path):
    done = debugged(tmp_path, "n; n; n; n; n; n; p total; c")
    assert [line for line, _ in stops(done.stdout)][:6] == [15, 16, 17, 16, 17, 16]
    assert "array([ 2,  6, 10, 14], dtype=int32)" in done.stdout


def test_a_conditional_breakpoint_and_the_callers_frame(tmp_path):
    done = debugged(tmp_path, "b 7, tile[0] == 1; c; p twice; up; p trip, total; ll; c")
    assert "array([2, 4, 6, 8], dtype=int32)" in done.stdout
    assert "(np.int32(1), array([0, 2, 4, 6], dtype=int32))" in done.stdout
    assert re.search(r"def kernel.*\n(.*\n){6} 17  ->\s+total \+= doubled", done.stdout), done.stdout


def test_quitting_ends_the_launch(tmp_path):
    done = debugged(tmp_path, "q; y")
    assert done.returncode and "result" not in done.stdout


@tilec.jit
def hand_over(flag):
    me = tl.program_id(0)
    while tl.atomic_load(flag) != 1 - me:
        pass
    breakpoint()
    tl.atomic_add(flag + me * 0 + tl.load(flag + 1), 1)


def test_any_hook_sees_the_frame_of_whichever_program_runs(monkeypatch):
    seen = []

    def hook():
        frame = sys._getframe(1)
        seen.append((frame.f_code.co_name, frame.f_lineno - hand_over.tree.lineno, frame.f_locals["me"]))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    hand_over[(2,)](np.zeros(2, np.int32))
    assert seen == [("hand_over", 4, 1), ("hand_over", 4, 0)]
    with pytest.raises(tilec.KernelFault, match="flag"):
        hand_over[(2,)](np.array([0, 9], np.int32))


def test_a_breakpoint_is_an_error_on_a_gpu(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    with pytest.raises(tilec.CompilationError, match=r"only under TILEC_BACKEND=interp.*\n\s+breakpoint\(\)"):
        hand_over[(2,)](np.zeros(2, np.int32))


@tilec.jit
def speak(x, N: tl.constexpr):
    row = tl.load(x + tl.arange(0, N))
    print(f"{{max}} {tl.max(row):.2f} of {N}, {row:.1f}")
    print(row[:, None] > 1, (tl.sum(row).to(tl.uint8) - 9, "a"), row.dtype, sep=" | ", end="!\n")


def test_print_shows_values(capsys):
    speak[(1,)](np.array([0.5, 2], np.float32), 2)
    expected = """\
        {max} 2.00 of 2, [0.5 2.0]
        [[False]
         [ True]] | (249, 'a') | fp32!
    """
    assert capsys.readouterr().out == textwrap.dedent(expected)


def test_a_gpu_prints_what_it_can(capsys, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    speak[(1,)](np.array([0.5, 2], np.float32), 2)
    assert "idx () {max} {} of 2,: (operand 0) 2.000000" in capsys.readouterr().out


@tilec.jit
def normalised(x, HOW: tl.constexpr):
    at = x + tl.program_id(0) * 4 + tl.arange(0, 2)[:, None] * 2 + tl.arange(0, 2)[None, :]
    tile = tl.load(at)
    if HOW == "subtract":
        tile = tile - tl.max(tile, 1)[:, None]
    elif HOW == "sum":
        tile = tl.sum(tile * (tl.arange(0, 2) - 0.5), 1)[:, None]
    else:
        tile = tl.dot(tile, tl.zeros((2, 2), tl.float32))
    tl.store(at, tile)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("subtract", r"`subf` of -inf and -inf makes a NaN \(at index \[1, 0\].*\n\s+tile = tile - tl.max"),
        ("sum", r"`reduce` makes a NaN \(at index \[1\]"),
        ("dot", r"`dot` makes a NaN \(at index \[1, 0\]"),
    ],
)
def test_the_first_nan_that_is_made(monkeypatch, how, message):
    x = np.array([1, np.nan, 2, 3, np.nan, 1, -np.inf, -np.inf], np.float32)
    normalised[(2,)](x.copy(), how)
    monkeypatch.setenv("TILEC_CHECK", "nan")
    with pytest.raises(tilec.KernelFault, match=r"program \(1, 0, 0\): " + message):
        normalised[(2,)](x, how)
