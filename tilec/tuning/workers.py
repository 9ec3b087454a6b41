"""Compiles many kernels at once. The passes are Python, so that takes processes.

Workers are given tile IR. They are not forked, which is unsafe among threads, and never import the user's program.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from tilec import config
from tilec.backend.compiler import CompiledKernel
from tilec.errors import OutOfResources
from tilec.tuning.progress import progress

_KERNELS_PER_WORKER = 2  # A worker must import the compiler first.
_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as workers; workers.serve()"


def compile_all(kernels: Iterable[CompiledKernel]) -> int:
    """Takes each to its cubin, and says how many had none.

    One that is over a resource limit gets a `refusal`, which it raises when it is used.
    """
    pending = [kernel for kernel in dict.fromkeys(kernels) if _is_pending(kernel)]
    if not pending:
        return 0
    with progress(f"Compiling {pending[0].name}", len(pending)) as advance:
        portable = [kernel for kernel in pending if not kernel.options.has_outside_passes]
        count = min(config.jobs(), len(portable) // _KERNELS_PER_WORKER)
        if count > 1 and sys.executable:
            _share_out(deque(portable), count, advance)
        # What a worker failed at is done again here, so that its error is raised whole.
        for kernel in filter(_is_pending, pending):
            _assemble(kernel)
            advance()
    return len(pending)


def serve() -> None:
    """A worker: reads kernels and writes them back compiled, one line of JSON each."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for line in sys.stdin:
        kernel = CompiledKernel.from_record(json.loads(line))
        _assemble(kernel)
        print(json.dumps([kernel.to_record(), kernel.refusal]), file=replies, flush=True)


def _is_pending(kernel: CompiledKernel) -> bool:
    return "cubin" not in kernel.products.stages and kernel.refusal is None


def _assemble(kernel: CompiledKernel) -> None:
    try:
        kernel.asm["cubin"]
    except OutOfResources as refusal:
        kernel.refusal = str(refusal)


def _share_out(queue: deque[CompiledKernel], count: int, advance: Callable[[], None]) -> None:
    def feed(worker: subprocess.Popen[str]) -> None:
        assert worker.stdin and worker.stdout
        with contextlib.suppress(IndexError, OSError, ValueError):  # The queue is empty, or the worker has ended.
            while True:
                kernel = queue.popleft()
                print(json.dumps(kernel.to_record()), file=worker.stdin, flush=True)
                record, kernel.refusal = json.loads(worker.stdout.readline())
                kernel.products = CompiledKernel.from_record(record).products
                kernel.on_progress(kernel)
                advance()

    command, pipe = [sys.executable, "-c", _START, *map(str, sys.path)], subprocess.PIPE
    with contextlib.suppress(OSError), ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as cleanup:
        feeders = []
        for _ in range(count):
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
            cleanup.enter_context(worker)
            cleanup.callback(worker.kill)
            feeders.append(threads.submit(feed, worker))
        for feeder in feeders:
            feeder.result()
