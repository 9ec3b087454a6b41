"""Finds the kernel that `file.py:name` means, and reads the signature to compile it for."""

import ast
import contextlib
import functools
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lark

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError, Error, SourceLocation
from tilec.language.function import TileFunction
from tilec.runtime.arguments import Arguments, Rule, make_binder, rules_of
from tilec.signature import Constant, Description, Pointer, Scalar, Tuple

_GRAMMAR = r"""
signature: (argument ("," argument)* ","?)?
argument: [NAME "="] value
?value: "*" NAME [":" COUNT]             -> pointer
      | NAME ":" COUNT                   -> scalar
      | NAME                             -> name
      | (NUMBER | STRING)                -> literal
      | "(" (value ("," value)* ","?)? ")" -> items
NAME: /[^\W\d][\w.]*/
COUNT: /\d+/
NUMBER: /[-+]?(0[xX][\da-fA-F]+|(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)/
STRING: /"[^"]*"|'[^']*'/
%ignore /\s+/
"""
_KEYWORDS = {"None": None, "True": True, "False": False, "inf": float("inf"), "nan": float("nan")}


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


def run_file(path: str) -> dict[str, Any]:
    """Runs it, though not as `__main__`, and gives its globals."""
    if not Path(path).is_file():
        raise Error(f"there is no file {path}")
    sys.path.insert(0, str(Path(path).resolve().parent))
    try:
        with errors_located(path, "running the file"):
            return runpy.run_path(path, run_name=Path(path).stem.replace(".", "_") + "_kernels")
    finally:
        sys.path.pop(0)


def load_kernel(path: str, name: str) -> tuple[TileFunction, dict[str, Any]]:
    """Gives the kernel and the file's globals."""
    namespace = run_file(path)
    kernel = namespace.get(name)
    while not isinstance(kernel, TileFunction) and hasattr(kernel, "fn"):  # Decorators such as a tuner wrap it.
        kernel = getattr(kernel, "fn", None)
    if not isinstance(kernel, TileFunction):
        kernels = ", ".join(key for key, value in namespace.items() if isinstance(value, TileFunction)) or "none"
        raise Error(f"{path} has no kernel named {name!r}; its kernels are: {kernels}")
    return kernel, namespace


def describe_arguments(kernel: TileFunction, signature: str, namespace: dict[str, Any]) -> dict[str, Description]:
    """Names in the signature that are not types are looked up in `namespace`."""
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    for argument in _parse(signature).children:
        name, value = argument.children
        if name is None and keywords:
            raise Error(f"in the signature, every argument after {next(iter(keywords))} needs a name")
        if name is None:
            positional.append(_evaluate(value, namespace))
        else:
            keywords[str(name)] = _evaluate(value, namespace)
    try:
        values, others = make_binder(kernel.__name__, kernel.signature)(*positional, **keywords)
    except TypeError as error:
        raise Error(f"{error}. Give them with --signature; the parameters are {', '.join(kernel.arg_names)}") from None
    described = {rule.name: _describe(value, rule) for value, rule in zip(values, rules_of(kernel, (), ()))}
    return described | {name: Constant(value) for name, value in others.items()}


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, start="signature", parser="lalr")


def _parse(signature: str) -> Any:
    try:
        return _parser().parse(signature)
    except lark.UnexpectedInput as error:
        at_end = isinstance(error, lark.UnexpectedToken) and error.token.type == "$END"
        column = len(signature) if at_end else error.pos_in_stream or 0
        raise Error(f"cannot read the signature\n    {signature}\n    {' ' * column}^") from None


def _evaluate(tree: Any, namespace: dict[str, Any]) -> Any:
    if tree.data == "items":
        return tuple(_evaluate(item, namespace) for item in tree.children)
    text = str(tree.children[0])
    try:
        if tree.data == "literal":
            return ast.literal_eval(text)
        if tree.data == "name":
            return _look_up(text, namespace)
        dtype = dtypes.from_name(text)
    except (ValueError, SyntaxError) as error:
        raise Error(f"in the signature: {error}") from None
    count = int(tree.children[1] or dtype.itemsize)
    if count not in (1, 2, 4, 8, 16):
        raise Error(f"in the signature, the number after '{text}:' must be 1, 2, 4, 8 or 16, not {count}")
    if tree.data == "pointer":
        return Pointer(dtype, max(count, dtype.itemsize))
    if not dtype.is_int():
        raise Error(f"in the signature, '{text}:{count}' is not an integer, so it has no divisibility")
    return Scalar(dtype, count, is_one=count == 1)


def _look_up(name: str, namespace: dict[str, Any]) -> Any:
    first, *attributes = name.split(".")
    if name in _KEYWORDS:
        return _KEYWORDS[name]
    try:
        return dtypes.from_name(name)
    except ValueError:
        try:
            return functools.reduce(getattr, attributes, namespace[first])
        except (KeyError, AttributeError):
            raise ValueError(f"{name!r} is neither a type, such as fp32 or i64, nor a name in the file") from None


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
