"""From the start of a process to the result of a softmax on the host, with the disk cache warm.

Triton needs PyTorch, whose import is most of its time, so tilec runs both with it and without.
"""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.harness.cases import kernels_under

ROUNDS = 3
_WIDTH = 1024
_PEERS = [("tilec", "torch"), ("tilec", "alone"), ("triton", "torch")]


def _first_result(compiler: str, arrays: str) -> None:
    """Prints the clock once the arrays are ready, and again at the result."""
    if arrays == "torch":
        import torch

        x = torch.ones(_WIDTH).cuda()
        out, fetch = torch.empty_like(x), torch.Tensor.cpu
    else:
        import numpy as np

        import tilec

        x = tilec.to_device(np.ones(_WIDTH, np.float32))
        out, fetch = tilec.empty(_WIDTH, np.float32), np.asarray
    ready = time.monotonic()
    kernels_under(compiler).softmax[(1,)](x, out, _WIDTH, BLOCK=_WIDTH)
    result = fetch(out)
    print(ready, time.monotonic(), float(result[0]), any(name.startswith("mlir") for name in sys.modules), flush=True)
    os._exit(0)


def _round(is_warm: bool) -> list[tuple[float, float]]:
    """For each peer, the seconds in all and those after its arrays were ready. They run at once, on a core each."""
    environment = os.environ | {"TILEC_CACHE_DIR": os.path.join(os.environ["TRITON_CACHE_DIR"], "tilec")}
    commands = [[sys.executable, "-m", __spec__.name, *peer] for peer in _PEERS]
    started = [(time.monotonic(), subprocess.Popen(each, env=environment, stdout=subprocess.PIPE)) for each in commands]
    seconds = []
    for start, child in started:
        ready, end, value, has_mlir = child.communicate()[0].split()[-4:]
        if abs(float(value) * _WIDTH - 1) > 1e-3 or (is_warm and has_mlir == b"True"):
            raise RuntimeError(f"{child.args}: the result is {value}; MLIR was imported: {has_mlir}")
        seconds.append((float(end) - start, float(end) - float(ready)))
    return seconds


def main() -> None:
    from benchmarks.runtime.rows import emit

    _round(is_warm=False)
    rounds = [_round(is_warm=True) for _ in range(ROUNDS)]
    ours, alone, theirs = ([statistics.median(times) for times in zip(*peer)] for peer in zip(*rounds))
    emit("New process to first result, both with PyTorch", "s", ours[0], theirs[0])
    emit("The same, from when PyTorch has started", "s", ours[1], theirs[1])
    emit("New process to first result, tilec with no framework", "s", alone[0], theirs[0])


if __name__ == "__main__":
    _first_result(*sys.argv[1:])
