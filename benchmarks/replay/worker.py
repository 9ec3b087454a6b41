"""Compiles launches to PTX with whichever tilec is on the path. One line of JSON comes in, and one goes out."""

import gc
import json
import os
import signal
import sys
import time
from typing import Any

import tilec
import tilec.language as tl
from benchmarks.replay.launches import Launch
from benchmarks.replay.rebuild import compile_launch

WAITING_FACTOR = 10
"""The limit is on CPU time, so that a busy machine does not trip it. A worker that only waits gets this much more."""


@tilec.jit
def _warm_up(x, n):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(n):
        total += tl.dot(tl.load(x + step * 4096 + at), tl.load(x + at))
    tl.store(x + at, total - tl.max(total, 1)[:, None])


def _compile(launch: Launch) -> dict[str, Any]:
    os.environ["TILEC_TARGET"] = launch.target
    start = time.process_time()
    try:
        compiled = compile_launch(launch)
        result = {"status": "compiled", "ptx": compiled.asm["ptx"], "shared_bytes": compiled.shared_bytes}
    except Exception as error:
        is_refusal = isinstance(error, tilec.Error) and not isinstance(error, tilec.InternalError)
        result = {"status": "refused" if is_refusal else "crashed", "message": f"{type(error).__name__}: {error}"}
    return result | {"seconds": time.process_time() - start}


def main(limit_seconds: float) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Kernels may print while they compile.
    os.environ["TILEC_BACKEND"] = "sim"  # With "cuda", `warmup` would run ptxas.
    _compile_first()
    print(json.dumps({"status": "ready"}), file=replies, flush=True)
    for line in sys.stdin:
        # These signals end the process, even inside MLIR or LLVM.
        signal.setitimer(signal.ITIMER_PROF, limit_seconds)
        signal.setitimer(signal.ITIMER_REAL, limit_seconds * WAITING_FACTOR)
        result = _compile(Launch(**json.loads(line)))
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(result), file=replies, flush=True)


def _compile_first() -> None:
    """So that no kernel's time includes importing the compiler."""
    signal.alarm(300)
    try:
        _warm_up.warmup(tl.float16, 8).asm["ptx"]
    except tilec.Error as error:  # The corpus will show what else fails.
        print(error, file=sys.stderr)
    signal.alarm(0)
    gc.freeze()


if __name__ == "__main__":
    main(float(sys.argv[1]))
