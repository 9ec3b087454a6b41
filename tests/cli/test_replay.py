"""Saving a launch, and running it again."""

import bdb
import runpy
from unittest import mock

import numpy as np
import pytest

from tilec.cli.main import main

KERNEL = """\
import tilec, tilec.language as tl

@tilec.jit
def shift(out, x, sizes, scale, TYPE: tl.constexpr):
    i = tl.arange(0, 8)
    tl.store(out + i, (tl.load(x + i * sizes[1], i < sizes[0]) * scale).to(TYPE) + (sizes[2] > 0))
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Launches on overlapping arrays, of which one runs backwards, and then deletes the source."""

    def launch(count=8):
        (source := tmp_path / "kernels.py").write_text(KERNEL)
        names, memory = runpy.run_path(str(source)), np.arange(13, dtype=np.float32)
        with monkeypatch.context() as patch:
            patch.setenv("TILEC_CAPTURE", str(tmp_path / "saved"))
            patch.setenv("TILEC_BACKEND", "interp")
            try:
                names["shift"][(1,)](
                    memory[1:9],
                    memory[: 12 - count : -1],
                    (8, -1, 2**63),
                    0.5,
                    names["tl"].int32,
                )
            finally:
                source.unlink()
        return memory[1:9]

    launch.file = lambda: str(*(tmp_path / "saved").glob("shift-*.launch"))
    return launch


def test_a_launch_runs_again_on_each_backend(saved, backend, tmp_path, capsys):
    wanted = saved()
    assert main(["replay", saved.file(), "--save", str(tmp_path / "after.npz")]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "after.npz")["out"], wanted)
    assert "out: 7 of 8 elements changed, and 0 are NaN" in capsys.readouterr().out


def test_a_fault_is_shown_at_the_saved_line(saved, capsys, monkeypatch):
    with pytest.raises(Exception, match="out-of-bounds"):
        saved(count=3)
    monkeypatch.setattr("linecache.cache", {})
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    assert main(["replay", saved.file()]) == 1
    assert "tl.load(x + i * sizes[1]" in capsys.readouterr().err


def test_an_edited_kernel_takes_the_saved_arguments(saved, tmp_path, capsys, monkeypatch):
    saved()
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    main(["replay", saved.file(), "--source"])
    (tmp_path / "edited.py").write_text(capsys.readouterr().out + "    print(TYPE, tl.load(x), scale)\n")
    assert main(["replay", saved.file(), "--kernel", f"{tmp_path / 'edited.py'}:shift"]) == 0
    assert capsys.readouterr().out.startswith("int32 12.0 0.5\n")


def test_quitting_the_debugger_gives_no_traceback(saved, tmp_path, monkeypatch):
    saved()
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    monkeypatch.setattr("sys.breakpointhook", mock.Mock(side_effect=bdb.BdbQuit))
    (tmp_path / "edited.py").write_text(KERNEL + "    breakpoint()\n")
    assert main(["replay", saved.file(), "--kernel", f"{tmp_path / 'edited.py'}:shift"]) == 1


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x.replace(b"launch 1", b"launch 7"), lambda x: b""])
def test_a_damaged_file_is_refused(saved, tmp_path, damage, capsys):
    saved()
    with open(saved.file(), "rb") as whole:
        (tmp_path / "bad.launch").write_bytes(damage(whole.read()))
    assert main(["replay", str(tmp_path / "bad.launch")]) == 1
    assert "bad.launch is " in capsys.readouterr().err


def test_a_launch_over_the_limit_runs_and_is_not_saved(saved, monkeypatch):
    monkeypatch.setenv("TILEC_CAPTURE_MEGABYTES", "0")
    with pytest.warns(UserWarning, match="over the 0 MiB of TILEC_CAPTURE_MEGABYTES"):
        assert saved()[0] == 7
    assert not saved.file()
