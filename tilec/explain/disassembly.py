"""SASS with the source's lines in comments."""

from tilec.backend.toolkit import disassemble
from tilec.errors import Error


def disassemble_with_lines(image: bytes) -> str:
    """If that fails, the plain disassembly, or its error."""
    try:
        return disassemble(image, "--print-line-info")
    except Error:
        return disassemble(image)
