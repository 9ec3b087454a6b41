"""A child that is forked while another thread compiles can compile too."""

import gc
import os
import signal
import sys
import threading

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec import forks
from tilec.backend import llvm

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def put(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


def child_succeeds(work):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def compile_and_run():
    compiled = tilec.jit(put)[(1,)](out := np.zeros(1, np.int32), 3)
    assert out[0] == 3 and compiled.asm["cubin"] and gc.isenabled()


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")


def test_while_the_users_code_waits_in_a_compile():
    inside, done, out = threading.Event(), threading.Event(), np.zeros(1, np.int32)

    class Slow:
        @property
        def value(self):
            inside.set()
            return 1 + done.wait(20)

    @tilec.jit
    def kernel(out, slow: tl.constexpr):
        tl.store(out, slow.value)

    thread = threading.Thread(target=kernel[(1,)], args=(out, Slow()))
    thread.start()
    inside.wait()
    succeeded = child_succeeds(compile_and_run)
    done.set()
    thread.join()
    assert succeeded and out[0] == 2


@pytest.mark.parametrize("busy", [forks.postponed, lambda: llvm.llvm.ffi.lib._lock], ids=["compiler", "llvm"])
def test_a_fork_waits_for_work_that_a_child_could_not_resume(busy):
    inside, finished = threading.Event(), []

    def work():
        with busy():
            inside.set()
            threading.Event().wait(0.2)
            finished.append(True)

    thread = threading.Thread(target=work)
    thread.start()
    inside.wait()
    assert child_succeeds(lambda: (finished[0], compile_and_run()))
    thread.join()


def test_a_fork_waits_for_an_import(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import sys, time\nsys.importing.set()\ntime.sleep(0.2)\nWHOLE = True\n")
    monkeypatch.setattr(tilec, "__path__", [*tilec.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "importing", threading.Event(), raising=False)
    thread = threading.Thread(target=__import__, args=("tilec.slow",))
    thread.start()
    sys.importing.wait()
    succeeded = child_succeeds(lambda: sys.modules["tilec.slow"].WHOLE)
    thread.join()
    del sys.modules["tilec.slow"], tilec.slow
    assert succeeded
