"""SASS with the source's lines in comments."""

import subprocess
import tempfile

from tilec.backend.toolkit import _TOOL_SECONDS, _candidates, _run, disassemble
from tilec.errors import Error


def disassemble_with_lines(image: bytes) -> str:
    """If that fails, the plain disassembly, or its error."""
    for tool in _candidates("nvdisasm"):
        with tempfile.NamedTemporaryFile(prefix="tilec-", suffix=".cubin", buffering=0) as file:
            file.write(image)
            try:
                done = _run([tool, "--print-code", "--print-line-info", file.name], _TOOL_SECONDS)
            except subprocess.TimeoutExpired:
                raise Error(f"{tool} did not finish within {_TOOL_SECONDS} s") from None
        if done.returncode == 0:
            return done.stdout
    return disassemble(image)
