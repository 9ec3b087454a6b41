"""The disk cache: what its key covers, and what it survives."""

import errno
import functools
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.backend import toolkit
from tilec.runtime.cache import fingerprint, store

STEP = 1
SCRIPT = """
import multiprocessing, os, sys
import numpy as np
import tilec, tilec.language as tl
from tilec.runtime.cache import store

@tilec.jit
def copy(x, out):
    tl.store(out, tl.load(x) + 1)

def compile_it(is_killed=False):
    if is_killed:
        os.replace = lambda *paths: os.kill(os.getpid(), 9)
    x = np.ones(4, np.float32)
    compiled = copy.warmup(x, x, grid=(1,))
    assert compiled.options.aliased and compiled.registers and compiled.written == [1] and compiled.plan.threads == 128

def exit_codes(count, *args):
    children = [multiprocessing.get_context("fork").Process(target=compile_it, args=args) for _ in range(count)]
    [child.start() for child in children]
    return [child.join() or child.exitcode for child in children]

if "race" in sys.argv:
    copy.warmup(tl.int8, tl.int8)  # The children share the cost of importing the compiler.
    before = store.entries(store.folder())
    assert exit_codes(1, True) == [-9] and store.entries(store.folder()) == before
    assert exit_codes(8) == [0] * 8
else:
    compile_it()
    assert not any(name.startswith(("mlir", "llvmlite")) for name in sys.modules)
"""


@tilec.jit
def plus_step(value):
    return value + STEP


@tilec.jit
def minus_step(value):
    return value - STEP


helper = plus_step


def put(out, VALUE: tl.constexpr):
    tl.store(out, helper(VALUE))


def is_hit(*args, source=put, **keywords):
    """A new `jit` object has compiled nothing, as in a new process."""
    return not tilec.jit(source).warmup(*(args or (tl.float32, 1)), **keywords).seconds


@pytest.fixture(autouse=True)
def cached_for_the_simulator(cache_dir, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.delenv("TILEC_TARGET", raising=False)


def test_a_hit_runs_on_the_gpu(fake_gpu):
    out = np.zeros(2, np.float32)
    first, second = (tilec.jit(put)[(1,)](array, 4) for array in (out.copy(), out))
    assert first.seconds and not second.seconds.get("frontend") and out[0] == 5
    assert (second.asm["cubin"], second.remarks, second.registers) == (
        first.asm["cubin"],
        first.remarks,
        first.registers,
    )


def test_every_argument_and_option_is_in_the_key():
    other_nan = struct.unpack(">d", bytes.fromhex("fff8000000000000"))[0]
    calls = [((tl.float32, value), {}) for value in (1, True, 1.0, 0.0, -0.0, float("nan"), other_nan)]
    calls += [
        ((tl.float16, 1), {}),
        ((np.zeros(8, np.float32)[1:], 1), {}),
        ((), {"num_warps": 2}),
        ((), {"tma": False}),
    ]
    for expected in (False, True):
        assert [is_hit(*args, **keywords) for args, keywords in calls] == [expected] * len(calls)


def test_globals_helpers_the_target_and_the_tools_are_in_the_key(monkeypatch, tmp_path):
    (other_ptxas := tmp_path / "ptxas").touch()
    changes = [
        lambda patch: patch.setitem(globals(), "STEP", 1.0),
        lambda patch: patch.setitem(globals(), "helper", minus_step),
        lambda patch: patch.setenv("TILEC_TARGET", "sm_80"),
        lambda patch: patch.setattr(toolkit, "find_ptxas", lambda: other_ptxas),
    ]
    assert not is_hit()
    for change in changes:
        with monkeypatch.context() as patch:
            change(patch)
            assert not is_hit()
        assert is_hit()


def test_tilecs_own_source_is_in_the_key(monkeypatch, tmp_path):
    assert Path(tilec.__file__).parent == fingerprint._PACKAGE
    monkeypatch.setattr(fingerprint, "_PACKAGE", tmp_path)
    monkeypatch.setattr(fingerprint, "_installation", fingerprint._installation.__wrapped__)
    for text, expected in (("a = 1", False), ("a = 2", False), ("a = 1", True)):
        (tmp_path / "a_pass.py").write_text(text)
        assert is_hit() == expected


def test_the_languages_functions_are_told_apart():
    functions = [tl.exp, tl.log, tl.atomic_add, tl.atomic_max, tl.extra.libdevice.sin, tl.extra.libdevice.cos, min]
    assert len(set(map(fingerprint.fingerprint, functions))) == len(functions)


def test_what_no_key_can_describe_is_never_stale(monkeypatch):
    @functools.wraps(max)
    def from_the_environment():
        return int(os.environ["A_SETTING"])

    def source(out):
        tl.store(out, from_the_environment())

    out, lowered = np.zeros(1, np.int32), []
    for setting in (3, 4, 3):
        monkeypatch.setenv("A_SETTING", str(setting))
        lowered.append(bool(tilec.jit(source)[(1,)](out).seconds))
        assert out[0] == setting
    assert lowered == [True, True, False]


def test_a_bad_entry_is_a_miss_and_is_replaced():
    is_hit(tl.float32, 2)
    (other,) = store.entries(store.folder())
    is_hit()
    (path,) = {entry.path for entry in store.entries(store.folder())} - {other.path}
    good = path.read_bytes()
    flipped, newer = good[:-9] + bytes([good[-9] ^ 1]) + good[-8:], good.replace(b" 1 ", b" 2 ", 1)
    for bad in (b"", good[: len(good) // 2], flipped, newer, other.path.read_bytes()):
        path.write_bytes(bad)
        assert (is_hit(), is_hit()) == (False, True)


def test_a_read_only_folder_still_serves(monkeypatch):
    def refuse(*arguments, **keywords):  # Permissions would not stop root.
        raise OSError(errno.EROFS, "Read-only file system")

    is_hit()
    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert (is_hit(), is_hit(tl.float32, 2), is_hit(tl.float32, 2)) == (True, False, False)


def test_it_can_be_off_unusable_or_bypassed(monkeypatch, cache_dir, tmp_path):
    (tmp_path / "file").touch()
    is_hit()
    monkeypatch.chdir(tmp_path)
    for name, value in (("TILEC_CACHE_DIR", "off"), ("TILEC_CACHE_DIR", "file"), ("TILEC_DUMP_DIR", "dump")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert not is_hit() and not is_hit()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "dump", "file"]


def test_the_cap_removes_the_least_recently_used_and_nothing_else(monkeypatch):
    is_hit(tl.float32, 1), is_hit(tl.float32, 2)
    entries = store.entries(store.folder())
    abandoned, foreign = store.folder() / f".tilec-{'0' * 16}.part", store.folder() / "notes.kernel"
    for path in (abandoned, foreign, *(entry.path for entry in entries)):
        path.touch()
        os.utime(path, (0, 0))
    monkeypatch.setattr(tilec.config, "cache_bytes", lambda: entries[0].size * 5 // 2)
    assert is_hit(tl.float32, 1) and not is_hit(tl.float32, 3)
    assert is_hit(tl.float32, 1) and is_hit(tl.float32, 3) and not is_hit(tl.float32, 2)
    assert foreign.exists() and not abandoned.exists()


def test_eight_processes_and_a_killed_one_leave_a_hit_that_needs_no_compiler(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(Path(tilec.__file__).parent.parent), prepend=os.pathsep)
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    subprocess.run([sys.executable, script, "race"], check=True)
    assert all(store.read(entry.path) for entry in store.entries(store.folder()))
    subprocess.run([sys.executable, script], check=True)
