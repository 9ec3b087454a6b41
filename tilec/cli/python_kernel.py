"""Finds the kernel that `file.py:name` means, and fits a signature to its parameters."""

import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilec import compat
from tilec.cli.signature_text import Entry, mistake, read_signature
from tilec.compat.translation import Translator
from tilec.dtypes import DType
from tilec.errors import CompilationError, Error, SourceLocation
from tilec.frontend.from_triton import is_tritons
from tilec.language.function import TileFunction
from tilec.runtime.launch.arguments import Arguments, Rule, make_binder, rules_of
from tilec.runtime.wrappers import KernelWrapper
from tilec.signature import Constant, Description, Pointer, Scalar, Tuple


@contextlib.contextmanager
def errors_located(path: str, doing: str) -> Iterator[None]:
    """Turns what the user's code raises into an error at its line in that file."""
    try:
        yield
    except Error:
        raise
    except SyntaxError as error:
        where = SourceLocation(error.filename or path, error.lineno or 1, error.offset or 1)
        raise CompilationError(error.msg, where) from None
    except (Exception, SystemExit) as error:
        lines = [frame.lineno or 1 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        message = f"{doing} raised {type(error).__name__}: {error}"
        raise Error(message, SourceLocation(path, lines[-1] if lines else 1)) from None


def file_and_name(kernel: str) -> tuple[str, str]:
    file, _, name = kernel.rpartition(":")
    if not file:
        raise Error(f"name the kernel as FILE.py:KERNEL, not as {kernel!r}")
    return file, name


def stand_in_if_needed(file: Path, module: str) -> None:
    if b"triton" in file.read_bytes():
        compat.install([module])


def run_file(path: str, as_main: bool = False) -> dict[str, Any]:
    """Runs a Python file, and gives its globals."""
    if not Path(path).is_file():
        raise Error(f"there is no file {path}")
    sys.path.insert(0, str(Path(path).resolve().parent))
    try:
        with errors_located(path, "running the file"):
            name = "__main__" if as_main else Path(path).stem.replace(".", "_") + "_kernels"
            stand_in_if_needed(Path(path), name)
            return runpy.run_path(path, run_name=name)
    finally:
        sys.path.pop(0)


def load_kernel(path: str, name: str) -> tuple[TileFunction, dict[str, Any]]:
    """Gives the kernel and the file's globals."""
    namespace = run_file(path)
    kernel = namespace.get(name)
    if is_tritons(type(kernel)):  # The file has imported it from a package that uses the real Triton.
        kernel = Translator()(kernel)
    while not isinstance(kernel, TileFunction) and hasattr(kernel, "fn"):  # Decorators such as a tuner wrap it.
        kernel = getattr(kernel, "fn", None)
    if not isinstance(kernel, TileFunction):
        kernels = [key for key, value in namespace.items() if isinstance(value, TileFunction | KernelWrapper)]
        cause = f"{path} has no kernel named {name!r}" if name else f"name a kernel, as {path}:KERNEL"
        raise Error(f"{cause}; its kernels are: {', '.join(kernels) or 'none'}")
    return kernel, namespace


def describe_arguments(kernel: TileFunction, signature: str, namespace: dict[str, Any]) -> dict[str, Description]:
    """Names in the signature that are not types are looked up in `namespace`."""
    entries = _by_parameter(kernel, signature, read_signature(signature, namespace))
    positional = [entry.value for entry in entries.values() if entry.name is None]
    keywords = {entry.name: entry.value for entry in entries.values() if entry.name}
    try:
        values, others = make_binder(kernel.__name__, kernel.signature)(*positional, **keywords)
    except TypeError as error:
        cause = f"{error}. Give them with --signature; the parameters are {', '.join(kernel.arg_names)}"
        raise (mistake(signature, len(signature.rstrip()), cause) if entries else Error(cause)) from None
    described = {}
    for value, rule in zip(values, rules_of(kernel, (), ())):
        try:
            described[rule.name] = _describe(value, rule)
        except Error as error:
            if rule.name not in entries:
                raise
            raise mistake(signature, entries[rule.name].position, error.message) from None
    return described | {name: Constant(value) for name, value in others.items()}


def _by_parameter(kernel: TileFunction, signature: str, entries: list[Entry]) -> dict[str, Entry]:
    parameters = kernel.signature.parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    takes_any_name = len(names) < len(parameters)
    listed = f"the parameters of {kernel.__name__} are {', '.join(names) or 'none'}"
    found: dict[str, Entry] = {}
    for index, entry in enumerate(entries):
        if entry.name is None and index and (before := entries[index - 1].name):
            raise mistake(signature, entry.position, f"every argument after {before} needs a name")
        if entry.name is None and index >= len(names):
            raise mistake(signature, entry.position, f"this is one argument too many; {listed}")
        name = entry.name or names[index]
        if name in found:
            raise mistake(signature, entry.position, f"{name} is given twice")
        if name not in names and not takes_any_name:
            raise mistake(signature, entry.position, f"there is no parameter {name}; {listed}")
        found[name] = entry
    return found


def _describe(value: Any, rule: Rule) -> Description:
    if isinstance(value, Pointer | Scalar):
        if rule.is_constant:
            raise Error(f"{rule.name} is a constexpr, so the signature must give its value")
        return value
    if isinstance(value, DType) and not rule.is_constant:
        return Scalar(value)
    if isinstance(value, tuple) and not rule.is_constant:
        return Tuple(tuple(_describe(item, rule) for item in value))
    return Arguments((), ()).describe(value, rule)
