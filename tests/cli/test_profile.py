"""`tilec profile`: its probes leave the schedule alone, its records are read rightly, and it blames the right wait."""

import json
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import tilec
import tilec.language as tl
from examples.matmul import matmul_kernel
from tilec.cli.main import main
from tilec.profiler.timeline import DOT, FULL_SLOT, OTHER, Site, marking, read_timeline

SCRIPT = """
import sys, torch, tilec
from examples.matmul import matmul_kernel
from tilec import ops

a, b, c = torch.randn(3, 4096, 4096, dtype=torch.bfloat16, device="cuda")
for stages in 1, 4:
    tiles = dict(BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, num_warps=8, num_stages=stages, planning="given")
    matmul_kernel[32, 16](a, b, c, 4096, 4096, 4096, 4096, 1, 4096, 1, **tiles)
    torch.testing.assert_close(c, a @ b, atol=1, rtol=0.02)
for batch in 4, 2:
    ops.attention(*torch.randn(3, batch, 16, 4096, 128, dtype=torch.bfloat16, device="cuda"))
sys.exit(0)
"""


def test_probes_change_no_decision(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    sites, (*passes, lowering) = [], tilec.default_pipeline()
    arguments = *[tl.bfloat16] * 3, 512, 512, 512, 512, 1, 512, 1, 128, 128, 64
    plain, probed = (
        matmul_kernel.warmup(*arguments, num_warps=8, arch=90, pipeline=[*passes, *marks, lowering])
        for marks in ([], [marking(1 << 40, sites)])
    )
    steps = [
        re.findall(r"wgmma\.\w+|mbarrier\.(?!test)\w+|cp\.async\.\w+|bar\.\w+", x.asm["ptx"]) for x in (plain, probed)
    ]
    assert steps[0] == steps[1] and plain.plan == probed.plan and plain.remarks == probed.remarks
    assert "%clock" not in plain.asm["ptx"] and probed.asm["ptx"].count("%clock") >= 2 * len(sites)
    assert {("producer", "an empty slot"), ("consumer", FULL_SLOT), ("consumer", DOT)} <= {x[:2] for x in sites}
    assert probed.spill_bytes == 0 and "serialized" not in probed.cubin.log


def test_each_timeline_is_compiled_for_its_own_table(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path))
    *passes, lowering = tilec.default_pipeline()
    arguments = *[tl.bfloat16] * 3, 512, 512, 512, 512, 1, 512, 1, 16, 16, 16
    for address in (1 << 40, 1 << 40, 1 << 41):
        probed = matmul_kernel.warmup(*arguments, arch=90, pipeline=[*passes, marking(address, sites := []), lowering])
        assert str(address) in probed.asm["ptx"] and sites


def recorded():
    """Two tracks of multiprocessor 0, across a wrap of the clock, and one of another."""
    table, sites = np.zeros((6, 3, 4), np.int64), [Site("consumer", FULL_SLOT, (("k.py", 3),)), Site("consumer", DOT)]
    table[0, 0, 0] = 3
    table[1] = [[5, 5, 7, 0], [-100, 1000, 0, 4], [-200, 900, 0, 0]]
    table[2, :, :2] = [[9, 9], [900, 2000], [800, 1900]]
    table[3:5, 1, :3] = [[-50, 550, 1], [600, 700, 2]]
    table[3, 2, :3] = [-100, 300, 1]
    return read_timeline(table.astype(np.uint32), sites), sites


def test_reading_records():
    timeline, (slot, dot) = recorded()
    assert (timeline.cycles, timeline.microseconds, timeline.is_cut) == (1100, 1.1, False)
    assert timeline.shares() == {slot: 0.5, Site("consumer", OTHER): 0.45, dot: 0.05}


def test_a_wait_within_another_is_counted_once():
    table, (slot, dot) = np.zeros((7, 1, 4), np.uint32), (sites := [Site("all warps", x) for x in (FULL_SLOT, DOT)])
    table[0, 0, 0], table[2, 0, 0] = 1, 1000
    table[3:, 0, :3] = [[0, 100, 1], [300, 400, 1], [500, 600, 1], [200, 800, 2]]
    timeline = read_timeline(table, sites)
    assert timeline.shares() == {slot: 0.3, dot: 0.4, Site("all warps", OTHER): 0.3}
    assert [start for start, _, _ in timeline.tracks[0].waits] == [0, 200, 300, 400, 500, 600]


def test_a_warp_keeps_its_role_outside_it_and_where_it_never_waits():
    table, sites = np.zeros((6, 2, 4), np.uint32), [Site("producer", FULL_SLOT), Site("all warps", "a barrier")]
    table[0, 0, 0], table[2, :, 0], table[3:5, 0, :3] = 2, 500, [[0, 100, 1], [200, 400, 2]]
    shares = {site[:2]: share for site, share in read_timeline(table, sites).shares().items()}
    assert shares == {("producer", OTHER): 0.7, ("producer", "a barrier"): 0.2, ("producer", FULL_SLOT): 0.1}


def test_the_tables_and_the_trace():
    pytest.importorskip("torch")
    from tilec.compare.bounds import Work
    from tilec.profiler import measure, output

    compiled = matmul_kernel.warmup(*[tl.float16] * 3, 64, 64, 64, 64, 1, 64, 1, 16, 16, 16, arch=90)
    profile = measure.Profile("k", "x=1", compiled, 100, Work(10**8, 10**9, 30, 20), recorded()[0], 102)
    facts = dict(row.cells for row in output.tables_of(profile)[0].rows)
    assert facts["Memory"] == "100.0 MB at 1,000 GB/s, 30% of a copy's rate"
    assert facts["Bound"] == "It reaches neither bound; its warps spend 50% of their time waiting for a full slot."
    spans = [event for event in json.loads(output.trace_of([profile]))["traceEvents"] if event["ph"] == "X"]
    assert Counter(event["name"] for event in spans) == {"block": 2, "a full slot k.py:3": 2, "a dot": 1}
    assert max(event["ts"] + event["dur"] for event in spans) == pytest.approx(1.1)
    profile.work, profile.failure = None, "no room"
    facts = dict(row.cells for row in output.tables_of(profile)[0].rows)
    assert facts["Time"] == "100.0 us" and "no room" in facts["Bound"]


WATCHED = """
import torch, tilec, tilec.language as tl
from tilec.runtime.launch import hooks

@tilec.autotune([tilec.Config({"N": 2}), tilec.Config({"N": 4})], key=[])
@tilec.jit
def fill(x, stream, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), stream)

first = fill

@tilec.jit
def fill(x, T: tl.constexpr):
    x.store([0], tl.zeros([2], T))

hooks.chosen["launch_enter_hook"].add(hook := lambda launch: print("hook"))
for _ in range(2):
    first[(1,)](torch.zeros(4), 7)
hooks.chosen["launch_enter_hook"].remove(hook)
for size, kind in (2, tl.int8), (2, tl.int32), (4, tl.int8), (8, tl.int8):
    fill[(1,)](tilec.TensorDescriptor.from_tensor(torch.zeros(size), [2]), kind, planning="timed")
raise KeyboardInterrupt
"""


def test_each_distinct_launch_is_reported_even_if_the_program_is_interrupted(tmp_path, monkeypatch, capsys):
    torch = pytest.importorskip("torch")
    from tilec.cli import profile as command
    from tilec.profiler import measure

    def measure_with_no_gpu(profile, kernel, grid, arguments, with_timeline):
        kernel[grid](**arguments)
        measured.append(profile.arguments)
        raise NotImplementedError("cannot copy it")

    measured = []
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    monkeypatch.setattr(command, "_check", lambda flags: None)
    monkeypatch.setattr(measure, "_measure", measure_with_no_gpu)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for name in "argv", "path":
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    (script := tmp_path / "script.py").write_text(WATCHED)
    assert main(["profile", str(script)]) == 1
    assert [re.sub(r", (num_|plan).*", "", call) for call in measured] == [
        "x=float32[4], stream=7, N=2",
        *("x=float32[2], T=int8", "x=float32[2], T=int32", "x=float32[4], T=int8"),
    ]
    printed = capsys.readouterr()
    assert printed.out.count("hook") == 2 and printed.out.count("cannot copy it") == 4
    assert "KeyboardInterrupt" in printed.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--trace", "script.py"], "cannot write the trace"),
        (["--trace", "none/trace.json"], "in a folder that exists"),
        (["--html", "none/pages"], "no folder"),
        (["--html", "script.py"], "no folder"),
        (["--shapes", "0"], "at least 1"),
        (["--html", "pages"], "needs a GPU"),
    ],
)
def test_refusals(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    (tmp_path / "script.py").write_text("print('ran')")
    assert main(["profile", *flags, "script.py"]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.gpu
def test_a_starved_matmul_waits_for_its_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    flags = "--trace", tmp_path / "trace.json", "--html", tmp_path, script
    printed = subprocess.check_output([sys.executable, "-m", "tilec.cli.main", "profile", *flags], text=True)
    starved, *others = (
        sum(map(int, re.findall(r"(\d+)% +(?:consumer|all warps) +a full slot", part)))
        for part in printed.split("Measured")[1:]
    )
    assert starved > 2 * max(others) and "could not be counted" not in printed
    assert len(list(tmp_path.glob("*.html"))) == 4 and json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
