"""Checks cases in a child process, so that a crash or a hang is one more result."""

import gc
import multiprocessing
import os
import re
import signal
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

from tests.fuzz import harness
from tilec.errors import CompilationError, Error, InternalError, OutOfResources


@dataclass(frozen=True)
class Outcome:
    verdict: str
    """passed, failed, or refused: the compiler turned the kernel down in the user's terms."""
    backend: str = ""
    message: str = ""
    details: str = ""

    @property
    def signature(self):
        """What stays the same from one kernel to another that meets the same fault."""
        headline = re.sub(r"\S*/\S+|\b(?:0x[0-9a-f]+|\w*\d+(?:x\w+)?)\b", "_", self.message.partition("\n")[0])
        return f"{self.backend}: {headline[:160]}"


def _outcome_of(error, backend):
    is_located = isinstance(error, CompilationError) and not isinstance(error, InternalError) and error.location
    # The generator writes only valid kernels, so the frontend may refuse none.
    is_refusal = backend != "interp" and (is_located or isinstance(error, OutOfResources))
    message = error.message if isinstance(error, Error) else str(error)
    details = str(error) if isinstance(error, harness.Mismatch) else traceback.format_exc(-6)
    return Outcome("refused" if is_refusal else "failed", backend, f"{type(error).__name__}: {message}", details)


def check(case, backends, folder, announce=lambda backend: None):
    """Compares each backend with the interpreter, in this process."""
    backend = "interp"
    try:
        announce(backend)
        kernel = case.load(folder)
        expected = harness.run(kernel, case.launch, backend)
        for backend in backends:
            announce(backend)
            harness.compare(case.launch, expected, harness.run(kernel, case.launch, backend))
    except Exception as error:
        return _outcome_of(error, backend)
    return Outcome("passed")


def _serve(connection, folder):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TILEC_CACHE_DIR"] = "off"
    gc.set_threshold(20_000, 20, 20)  # The compiler and the simulator make many objects that die young.
    while True:
        try:
            case, backends = connection.recv()
        except EOFError:
            return
        connection.send(check(case, backends, Path(folder), connection.send))


class Worker:
    """`seconds` is how long one backend may take over one kernel."""

    def __init__(self, seconds):
        self._seconds = seconds
        self._process = None

    def _start(self):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._folder = tempfile.TemporaryDirectory(prefix="tilec-fuzz-")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._folder.name), daemon=True)
        self._process.start()
        theirs.close()

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._folder.cleanup()
            self._process = None

    def check(self, case, backends):
        if not self._process:
            self._start()
        outcome = self._ask(case, backends)
        if outcome.verdict == "failed" and outcome.backend == "cuda":
            self.close()  # A fault on the GPU ends CUDA for the whole process.
        return outcome

    def _ask(self, case, backends):
        backend = "interp"
        try:
            self._connection.send((case, backends))
            while self._connection.poll(self._seconds):
                reply = self._connection.recv()
                if isinstance(reply, Outcome):
                    return reply
                backend = reply
            message = f"no answer within {self._seconds} seconds"
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            message = f"the process ended: {signal.Signals(-code).name if code < 0 else f'exit code {code}'}"
        self.close()
        return Outcome("failed", backend, message, message)
