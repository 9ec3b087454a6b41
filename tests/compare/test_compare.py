"""`tilec compare`. With no GPU, both compilers' interpreters run the kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tilec.cli.main import main

pytest.importorskip("torch")
pytest.importorskip("triton")
PROGRAM = Path(__file__).with_name("program.py")


def compare(tmp_path, *arguments, **environment):
    flags = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
    command = [sys.executable, "-m", "tilec", "compare", *flags, PROGRAM, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert "the program has [8.0, 7.0] 64.0" in done.stdout, "each launch took effect once"
    assert "<svg" in (tmp_path / "out.svg").read_text()
    return done, json.loads((tmp_path / "out.json").read_text())


def test_every_kernel_is_a_row_even_if_the_program_fails(tmp_path):
    done, record = compare(tmp_path, "trouble", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "the program's own fault" in done.stderr
    assert [(row["kernel"], row["outcome"]) for row in record["kernels"]] == [
        *(("unlike", "differs"), ("unknown", "refused")),
        *(("accumulate", "agrees"), ("square", "agrees"), ("through_table", "not run")),
    ]
    assert [launch["kernel"] for launch in record["launches"]].count("square") == 3
    assert "out is off by" in done.stdout and "Kernels: 1 differs, 1 refused, 2 agrees, 1 not run." in done.stdout


@pytest.mark.gpu
def test_times_and_bounds(tmp_path):
    done, record = compare(tmp_path)
    rows = {row["kernel"]: row for row in record["kernels"]}
    assert done.returncode == 0 and rows["square"]["triton_us"] > 0 < rows["square"]["tilec_us"]
    assert rows["accumulate"]["memory_bound_us"] is not None and rows["accumulate"]["tensor_bound_us"] == 0


def test_each_compiler_gets_its_own_best_config():
    from tilec.compare.report import best_of_configs, summary
    from tilec.compare.trial import Result

    times = {"a": (40, 90), "b": (60, 20)}
    (row,) = best_of_configs([Result("k", "m", "", name, triton_us=x, tilec_us=y) for name, (x, y) in times.items()])
    assert (row.config, row.triton_us, row.tilec_us) == ("b", 40, 20) and "2.00x Triton" in summary([row])


@pytest.mark.parametrize(
    "flags, message",
    [
        (["missing.py"], "there is no file missing.py"),
        (["--plot", "speed.txt", PROGRAM], "must end in one of .png"),
        (["--json", "no/folder.json", PROGRAM], "in a folder that exists"),
        (["--json", PROGRAM, PROGRAM], "name a new file"),
        (["--shapes", "0", PROGRAM], "--shapes must be at least 1"),
    ],
)
def test_bad_flags_are_refused_before_the_program_runs(flags, message, capsys):
    assert main(["compare", *map(str, flags)]) == 1 and message in capsys.readouterr().err


@pytest.mark.gpu
def test_the_kernels_that_inductor_writes(tmp_path):
    (script := tmp_path / "model.py").write_text(
        "import torch\nprint(torch.compile(lambda x: (x.sin() + 1).sum(1))(torch.zeros(4096, 4096).cuda())[0].item())"
    )
    done = subprocess.run(
        [sys.executable, "-m", "tilec", "compare", script], capture_output=True, text=True, check=True
    )
    assert "4096.0" in done.stdout and "Kernels: 1 agrees. On the 1 of" in done.stdout


def test_results_that_are_there_already_are_spoilt():
    import torch

    from tilec.compare.copies import Copies

    copies = Copies({name: torch.ones(4) for name in ("read", "stale", "fresh")})
    own = copies.arguments
    own["fresh"] += 1
    assert not copies.spoil_unchanged({own["fresh"].data_ptr()})
    assert copies.spoil_unchanged({own["stale"].data_ptr(), own["fresh"].data_ptr()})
    assert [round(float(own[name][0])) for name in own] == [1, -1, 1]
    twice = Copies(dict.fromkeys(("source", "target"), torch.ones(4)))
    assert twice.spoil_unchanged({twice.arguments["target"].data_ptr()}) and twice.arguments["target"][0] < 0
    edges = Copies({"stale": torch.tensor([0.0, torch.nan, -torch.inf], dtype=torch.float64)})
    edges.spoil_unchanged({edges.arguments["stale"].data_ptr()})
    assert edges.arguments["stale"].tolist() == [1, 1, torch.inf]
