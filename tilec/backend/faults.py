"""Turns a failure that is not the user's into an `InternalError`, with a saved file that reproduces it."""

import shlex
import tempfile
from collections.abc import Sequence

from tilec import config
from tilec.errors import CompilationError, Error, InternalError, OutOfResources


def is_refusal(error: BaseException) -> bool:
    """Whether it tells the user what is wrong with a kernel."""
    return isinstance(error, CompilationError | OutOfResources) and not isinstance(error, InternalError)


def our_fault(doing: str, cause: BaseException, ir_text: str, flags: Sequence[str]) -> InternalError:
    """`tilec-opt` with `flags` on `ir_text` fails the same way."""
    detail = str(cause) if isinstance(cause, Error) else f"{type(cause).__name__}: {cause}"
    message = f"tilec failed while {doing}. This is a fault in tilec, not in your kernel.\n{detail}"
    try:
        if folder := config.dump_dir():
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="tilec-fault-", suffix=".mlir", dir=folder, delete=False
        ) as file:
            command = shlex.join(["tilec-opt", file.name, *flags])
            file.write(f"{ir_text.rstrip()}\n// {command}\n")
    except OSError as error:
        return InternalError(f"{message}\nThe IR could not be saved: {error}")
    return InternalError(f"{message}\nPlease report it with the file that reproduces it:\n    {command}")
