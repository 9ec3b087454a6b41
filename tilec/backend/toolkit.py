"""Finds and runs NVIDIA's tools: `ptxas` to assemble and `nvdisasm` to disassemble. None of them needs a GPU."""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tilec import config, forks
from tilec.errors import CompilationError, Error, OutOfResources, SourceLocation
from tilec.targets import Target

OLDEST_PTXAS = (12, 9)
_USUAL_ROOT = Path("/usr/local/cuda")
_LIBDEVICE = Path("nvvm/libdevice/libdevice.10.bc")
_TOOL_SECONDS = 120


@dataclass(frozen=True)
class Cubin:
    image: bytes
    log: str
    """What `ptxas -v` said."""

    @property
    def registers(self) -> int:
        return self._figure(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._figure(r"(\d+) bytes spill stores")

    @property
    def serializes_wgmma(self) -> bool:
        return "wgmma.mma_async instructions are serialized" in self.log

    def _figure(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)


class Rejected(CompilationError):
    """`ptxas` does not take the PTX. Its complaint is the message."""


def assemble(ptx: str, architecture: str, *, fp_fusion: bool = True) -> Cubin:
    seconds = config.ptxas_seconds()
    flags = ["-v", "-lineinfo", f"--gpu-name={architecture}", *([] if fp_fusion else ["--fmad=false"])]
    with _temporary_file("kernel.ptx", ptx.encode()) as source:
        try:
            # Into a pipe: on a full disk ptxas leaves a part of its file, and reports success.
            done = _run([find_ptxas(), *flags, source, "-o", "/proc/self/fd/1"], seconds)
        except subprocess.TimeoutExpired:
            raise CompilationError(
                f"ptxas did not finish within {seconds} s. Use smaller tiles or more warps, unroll less, "
                "or raise TILEC_PTXAS_SECONDS"
            ) from None
    log = _text(done.stderr).replace(f"{source.parent}{os.sep}", "")
    if done.returncode == 0:
        return Cubin(done.stdout, log)
    if done.returncode == -signal.SIGKILL:
        raise Error("ptxas was killed, perhaps because the machine ran out of memory")
    if re.search(r"Register allocation failed|Insufficient registers", log):
        advice = "shrink the tiles, or change num_warps or maxnreg"
        message = f"the kernel needs more registers than a thread can have; {advice}\n{log.strip()}"
        raise OutOfResources(message, _blamed_source(ptx, log))
    raise Rejected(f"ptxas failed with status {done.returncode}:\n{log.strip()}")


def check_target(target: Target) -> None:
    """Assembles a kernel that does nothing."""
    header = ".version {}.{}\n.target {}".format(*divmod(target.ptx_version, 10), target.architecture)
    try:
        assemble(f"{header}\n.address_size 64\n.visible .entry nothing() {{ ret; }}", target.architecture)
    except Rejected as error:
        raise CompilationError(f"cannot compile for the target {target.name}: {error.message}") from None


def _blamed_source(ptx: str, log: str) -> SourceLocation | None:
    """The source of the instruction that ptxas names, or else of the kernel's first."""
    named = re.search(r"at line (\d+)", log)
    text = "\n".join(ptx.split("\n")[: int(named[1])]) if named else ptx
    places = re.findall(r"^\s*\.loc\s+(\d+) ([1-9]\d*) (\d+)", text, re.MULTILINE)
    if not places:
        return None
    number, line, column = places[-1 if named else 0]
    file = re.search(rf'^\s*\.file\s+{number} "(.*?)"$', ptx, re.MULTILINE)
    if not file:
        return None
    path = os.fsdecode(file[1].encode().decode("unicode_escape").encode("latin-1"))  # Other bytes come in octal.
    return SourceLocation(path, int(line), int(column))


def disassemble(image: bytes, *flags: str) -> str:
    """The SASS of a cubin."""
    tool = next(_candidates("nvdisasm"), None)
    if tool is None:
        raise Error("SASS needs nvdisasm: run `pip install nvidia-cuda-nvdisasm`, or put a CUDA toolkit on PATH")
    with _temporary_file("kernel.cubin", image) as file:
        try:
            done = _run([tool, "--print-code", *flags, file], _TOOL_SECONDS)
        except subprocess.TimeoutExpired:
            raise Error(f"{tool} did not finish within {_TOOL_SECONDS} s") from None
    if done.returncode:
        raise Error(f"{tool} failed; it must be as new as ptxas:\n{_text(done.stderr).strip()}")
    return _text(done.stdout)


@contextlib.contextmanager
def _temporary_file(name: str, content: bytes) -> Iterator[Path]:
    with forks.postponed(), contextlib.ExitStack() as cleanup:
        place = ""
        try:
            place = f" {tempfile.gettempdir()}"
            folder = tempfile.mkdtemp(prefix="tilec-")
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            Path(folder, name).write_bytes(content)
        except OSError as error:
            raise Error(
                f"cannot write {name} in the temporary folder{place}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder"
            ) from None
        yield Path(folder, name)


def find_ptxas() -> Path:
    return _find_ptxas(config.ptxas())


@functools.cache
def _find_ptxas(chosen: Path | None) -> Path:
    refused = []
    for path in [chosen] if chosen else _candidates("ptxas"):
        version = ptxas_version(path)
        if version and version >= OLDEST_PTXAS:
            return path
        refused.append(f"; {path} " + (f"is {version[0]}.{version[1]}" if version else "does not run"))
    raise Error(
        f"tilec needs ptxas {OLDEST_PTXAS[0]}.{OLDEST_PTXAS[1]} or newer{''.join(dict.fromkeys(refused))}. "
        "Run `pip install nvidia-cuda-nvcc`, or name one in TILEC_PTXAS"
    )


def ptxas_version(path: Path) -> tuple[int, int] | None:
    try:
        found = re.search(r"release (\d+)\.(\d+)", _text(_run([path, "--version"], _TOOL_SECONDS).stdout))
    except (Error, subprocess.TimeoutExpired):
        return None
    return (int(found[1]), int(found[2])) if found else None


@functools.cache
def find_libdevice() -> Path:
    for root in (find_ptxas().resolve().parent.parent, *config.toolkit_roots(), _USUAL_ROOT):
        if (root / _LIBDEVICE).is_file():
            return root / _LIBDEVICE
    from cuda import pathfinder

    try:
        return Path(pathfinder.find_bitcode_lib("device"))
    except RuntimeError:
        raise Error("this kernel needs libdevice: run `pip install nvidia-cuda-nvcc`, or set CUDA_HOME") from None


def _candidates(tool: str) -> Iterator[Path]:
    """NVIDIA's wheels and the environment's toolkit first, as `cuda.pathfinder` ranks them."""
    from cuda import pathfinder

    try:
        found = pathfinder.find_nvidia_binary_utility(tool)
    except (RuntimeError, OSError):  # Its last resort is to load a CUDA library, which can fail in many ways.
        found = None
    for place in (found, shutil.which(tool), _USUAL_ROOT / "bin" / tool):
        if place and os.access(place, os.X_OK):
            yield Path(place)


def _run(command: list[str | Path], seconds: int) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {error.strerror}") from None


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
