"""Words a user's mistakes in the user's terms, with the nearest thing that works."""

import ast
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from tilec.errors import CompilationError, Error
from tilec.frontend.scope import suggestion
from tilec.language.extra import libdevice
from tilec.language.values import describe, tensor

_HELPER = "define a helper outside the kernel, with @tilec.jit"
_UNSUPPORTED = {
    ast.Lambda: ("lambda", _HELPER),
    ast.FunctionDef: ("a nested def", _HELPER),
    ast.AsyncFunctionDef: ("a nested def", _HELPER),
    ast.ClassDef: ("class", "define it outside the kernel; a named tuple can hold tiles"),
    ast.Import: ("import", "import at the top of the file"),
    ast.ImportFrom: ("import", "import at the top of the file"),
    ast.Global: ("global", "a kernel reads globals without it, and cannot assign them"),
    ast.Nonlocal: ("nonlocal", "a kernel reads outer variables without it, and cannot assign them"),
    ast.Try: ("try", "test the condition with `if`, or mask the access"),
    ast.TryStar: ("try", "test the condition with `if`, or mask the access"),
    ast.Raise: ("raise", "use tl.static_assert or tl.device_assert"),
    ast.With: ("with", "write its body without it"),
    ast.Match: ("match", "use `if` and `elif`"),
    ast.Yield: ("yield", "return a tuple"),
    ast.YieldFrom: ("yield", "return a tuple"),
    ast.DictComp: ("a dictionary comprehension", "build a tuple with a list comprehension"),
    ast.SetComp: ("a set comprehension", "build a tuple with a list comprehension"),
}
# What NumPy and PyTorch users reach for.
_ELSEWHERE = {
    "astype": "x.to(dtype)", "float": "x.to(tl.float32)", "half": "x.to(tl.float16)", "long": "x.to(tl.int64)",
    "bool": "tl.int1", "matmul": "tl.dot", "transpose": "tl.trans", "concatenate": "tl.cat", "stack": "tl.join",
    "ones": "tl.full", "flatten": "tl.ravel",
    "clip": "tl.clamp", "mean": "tl.sum(x) / n", "prod": "tl.reduce", "any": "tl.max", "all": "tl.min",
    "size": "x.shape",
}  # fmt: skip


def unsupported(node: ast.AST) -> NoReturn:
    what, instead = _UNSUPPORTED.get(type(node), (f"Python's {type(node).__name__}", "compute it outside the kernel"))
    raise CompilationError(f"a kernel cannot use {what}; {instead}")


def missing_attribute(value: Any, name: str) -> CompilationError:
    is_language = isinstance(value, ModuleType) and value.__name__.startswith("tilec.language")
    if isinstance(value, ModuleType):
        owner = value.__name__.replace("tilec.language", "tl")
        message, hint = f"{owner} has no `{name}`", suggestion(name, getattr(value, "__all__", dir(value)), f"{owner}.")
    else:
        message, hint = f"{describe(value)} has no attribute `{name}`", suggestion(name, dir(value))
    if is_language or isinstance(value, tensor):
        if name in libdevice.FUNCTIONS:
            hint = f"; use tl.extra.libdevice.{name}"
        elif name in _ELSEWHERE:
            hint = f"; use {_ELSEWHERE[name]}"
    elif isinstance(value, tuple) and hasattr(list, name):
        hint = "; a list in a kernel has only `append` and `extend`, as statements"
    return CompilationError(message + hint)


class blame_user:
    """Reports what Python raises while it runs the user's own operation, such as `1 // 0`, as the user's mistake."""

    def __init__(self, doing: str = "") -> None:
        self.doing = doing

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, Error | RecursionError):
            cause = f"there is no key {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
            raise CompilationError(f"{self.doing}: {cause}" if self.doing else cause) from None
