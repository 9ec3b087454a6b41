"""What a tree makes of a launch: from the cache, or else from a worker process."""

import contextlib
import dataclasses
import functools
import gzip
import importlib.metadata
import json
import queue
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.replay import ptx
from benchmarks.replay.launches import Launch, ReplayError, digest_of, write_whole
from benchmarks.replay.trees import Tree

VERSION = 2
"""Of the cache. Raise it when `rebuild`, `worker` or `ptx.normalized` would give another result."""
_TOOLS = ("llvmlite", "xtc-mlir-python-bindings", "nvidia-cuda-nvcc")


@dataclasses.dataclass(frozen=True)
class Result:
    status: str
    """One of compiled, refused, crashed, timed out and absent."""
    message: str = ""
    code: str = ""
    """The digest of its normalized PTX."""
    shared_bytes: int = 0
    seconds: float = 0.0

    def is_like(self, other: "Result") -> bool:
        """The wording of a refusal may change."""
        return (self.status, self.code, self.shared_bytes) == (other.status, other.code, other.shared_bytes)


class Results:
    """Threads may share it. Each takes an idle worker of the tree that it wants, or starts one."""

    def __init__(self, cache: Path, limit_seconds: float, is_fresh: bool = False) -> None:
        tools = [
            sys.version,
            *(found.version for name in _TOOLS for found in importlib.metadata.distributions(name=name)),
        ]
        self.folder = cache / f"results-{VERSION}-{digest_of(tools)[:8]}"
        self.cached = 0
        """How many were read, and not compiled."""
        self._limit_seconds, self._is_fresh = limit_seconds, is_fresh
        self._idle: dict[Path, queue.SimpleQueue[_Worker]] = {}

    def of(self, tree: Tree, launch: Launch | None) -> Result:
        if launch is None:
            return Result("absent")
        path = self.folder / tree.folder.name / f"{launch.digest}.json"
        if not self._is_fresh and (result := self._read(path)):
            self.cached += 1
            return result
        idle = self._idle.setdefault(tree.folder, queue.SimpleQueue())
        try:
            worker = idle.get_nowait()
        except queue.Empty:
            worker = _Worker(tree, self._limit_seconds)
        reply = worker.compile(launch)
        if worker.process.returncode is None:
            idle.put(worker)
        if text := reply.pop("ptx", None):
            reply["code"] = digest_of(ptx.normalized(text))
            write_whole(self._ptx_path(reply["code"]), gzip.compress(text.encode(), 3))
        if worker.process.returncode not in (-signal.SIGINT, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGALRM):
            write_whole(path, json.dumps(reply).encode())  # Those say more about the machine than about the kernel.
        return Result(**reply)

    def ptx_of(self, result: Result) -> str:
        return gzip.decompress(self._ptx_path(result.code).read_bytes()).decode() if result.code else ""

    def close(self) -> None:
        for idle in self._idle.values():
            while not idle.empty():
                idle.get().stop()

    def _ptx_path(self, code: str) -> Path:
        return self.folder / "ptx" / f"{code}.gz"

    def _read(self, path: Path) -> Result | None:
        try:
            result = Result(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None
        deserves_more_time = result.status == "timed out" and result.seconds < self._limit_seconds
        return None if deserves_more_time or (result.code and not self._ptx_path(result.code).exists()) else result


class _Worker:
    def __init__(self, tree: Tree, limit_seconds: float) -> None:
        self._limit_seconds = limit_seconds
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - `stop` closes it
        start = functools.partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.process = start(**tree.python("benchmarks.replay.worker", limit_seconds), stderr=self._log)
        if not self.process.stdout.readline():
            raise ReplayError(f"the tilec of {tree.title} does not start:\n{self.stop()}")

    def compile(self, launch: Launch) -> dict:
        self._log.seek(0)
        self._log.truncate()
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(launch.to_json()), file=self.process.stdin, flush=True)
        if (line := self.process.stdout.readline()).endswith("\n"):
            return json.loads(line)
        last_words, status = self.stop(), self.process.returncode
        if -status in (signal.SIGPROF, signal.SIGALRM):
            return {"status": "timed out", "message": f"over {self._limit_seconds:g} s", "seconds": self._limit_seconds}
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return {"status": "crashed", "message": f"{cause}. {last_words}"}

    def stop(self) -> str:
        """Gives the end of what it printed."""
        self.process.communicate()
        with self._log:
            self._log.seek(0)
            return self._log.read().decode(errors="replace")[-1000:].strip()
