"""`tilec explain` in the terminal."""

import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import tilec
from tilec.analysis.occupancy import occupancy
from tilec.cli.main import main
from tilec.errors import Error
from tilec.explain import disassembly
from tilec.options import Options

EXAMPLES = Path(__file__).parents[2] / "examples"
SOFTMAX = f"{EXAMPLES}/softmax.py:softmax_kernel"


def number(text):
    return int(text.replace(",", ""))


def test_the_script_gives_the_signature_and_stops_at_the_launch(explained):
    assert "K=int32:16, MODE='<b>[red]') num_warps=4, num_stages=2, persistent=False\n" in explained.out
    assert explained.err == "before the launch\n"


def test_the_buffers_add_up_to_the_shared_memory(explained):
    buffers = re.findall(r"^  (\S+:\d+)? +([\d,]+) +([\d,]+)  (.*)", explained.out, re.MULTILINE)
    total = number(re.search(r"Shared memory +([\d,]+) of 232,448 bytes", explained.out)[1])
    assert max(number(offset) + number(size) for _, offset, size, _ in buffers) == total
    place, _, size, purpose = buffers[0]
    slots = int(re.fullmatch(r"(\d) stages of 64x64 f16 \+ 64x64 f16", purpose)[1])
    assert (place, number(size)) == ("[bold]<u>.py:8", slots * 2 * 64 * 64 * 2)


def test_remarks_stand_at_their_lines(explained):
    assert re.search(r"\[bold\]<u>\.py:10 +dot: wgmma m64n64k16", explained.out)
    assert re.search(r"Spills +none", explained.out) and "no room" not in explained.out


def test_spills_are_traced_to_lines(capsys):
    assert main(["explain", SOFTMAX, "-s", "*fp32:16, *fp32:16, 16, 16, 16, 4096", "--maxnreg=24"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Registers +24 a thread\n +Spills +[\d,]+ bytes stored", printed)
    assert re.search(r"loads and stores\n +softmax.py:1\d +\d+\n", printed)


def test_dropped_features_and_a_missing_nvdisasm_are_explained(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(disassembly, "disassemble", mock.Mock(side_effect=Error("SASS needs nvdisasm")))
    signature = "*fp16:16, " * 3 + "16, 16, 16, 16, 1, 16, 1, 64, 64, 64"
    flags = [
        "-s",
        signature,
        "--num-stages=1",
        "--shared-limit=16384",
        "--planning=given",
        "--html",
        str(tmp_path / "page.html"),
    ]
    assert main(["explain", f"{EXAMPLES}/matmul.py:matmul_kernel", *flags]) == 0
    printed = capsys.readouterr().out
    assert "no TMA, as shared memory has no room" in printed and "16,384 of 16,384 bytes" in printed
    assert "SASS needs nvdisasm" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "threads, registers, shared_bytes, barriers, blocks, limit",
    [
        (384, 41, 46214, 1, 3, "registers"),
        (64, 50, 20722, 3, 10, "shared memory"),
        (128, 24, 32, 1, 16, "warp slots"),
        (32, 16, 0, 0, 32, "block slots"),
        (32, 6, 220, 16, 4, "barriers"),
    ],
)
def test_occupancy_is_what_cudas_calculator_gives(threads, registers, shared_bytes, barriers, blocks, limit):
    """The figures are `cudaOccMaxActiveBlocksPerMultiprocessor`'s for an H100."""
    found = occupancy(Options(), threads=threads, registers=registers, shared_bytes=shared_bytes, barriers=barriers)
    assert (found.blocks, found.limited_by) == (blocks, [limit])


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["kernel"], "as FILE.py:KERNEL"),
        (["absent.py:kernel"], "there is no file absent.py"),
        ([f"{EXAMPLES}/add.py:absent"], "launches only add_kernel, so give the arguments of absent with --signature"),
        ([SOFTMAX, "-s", "*fp32, ?"], "signature at line 1, column 8"),
        ([SOFTMAX, "--num-warps=3"], "num_warps must be"),
        ([SOFTMAX, "--html", "softmax.py"], "cannot write the page to softmax.py"),
        ([SOFTMAX, "--html", "absent/page.html"], "in a folder that exists"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert main(["explain", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_file_that_imports_triton_and_tunes(tmp_path):
    (tmp_path / "tuned.py").write_text(
        """
import numpy as np, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 64}, num_warps=2)], key=[])
@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 8)
    tl.store(out + tl.arange(0, BLOCK), 1)

fill[(1,)](np.zeros(64, np.int32))
"""
    )
    command = [sys.executable, "-m", "tilec", "explain", f"{tmp_path / 'tuned.py'}:fill"]
    done = subprocess.run(command, cwd=Path(tilec.__file__).parents[1], capture_output=True, text=True)
    assert "BLOCK=64) num_warps=2" in done.stdout, done.stderr
