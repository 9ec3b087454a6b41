"""The GPU as a worker sees it."""

import contextlib
import fcntl
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path


def describe_gpu(device: str) -> dict[str, str]:
    import torch

    card = torch.cuda.get_device_name() if device == "cuda" else "none"
    return {"card": card, "cuda": str(torch.version.cuda), "torch": str(torch.__version__)}


def synchronize(device: str) -> None:
    """Raises if a fault has made CUDA unusable. After an error, this tells whether the worker can go on."""
    import torch

    if device == "cuda":
        torch.cuda.synchronize()


class GpuLock:
    """The right to time on the GPU. It is a lock on a file, so a worker that dies gives it up."""

    def __init__(self, path: Path) -> None:
        self._file, self._threads, self._depth = path.open("a"), threading.RLock(), 0
        self.seconds_waited = 0.0

    @contextlib.contextmanager
    def held(self, most_seconds: int = 0) -> Iterator[None]:
        """If it is held for longer, as when a kernel hangs, an alarm ends this process."""
        with self._threads:
            start = time.monotonic()
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self.seconds_waited += time.monotonic() - start
            self._depth += 1
            signal.alarm(most_seconds)
            try:
                yield
            finally:
                signal.alarm(0)
                self._depth -= 1
                if not self._depth:
                    fcntl.flock(self._file, fcntl.LOCK_UN)
