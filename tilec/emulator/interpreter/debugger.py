"""Shows a running kernel to Python's debugger, as frames at the kernel's own lines.

The interpreter runs in a second thread, which no debugger traces. The launching thread runs a stand-in for each call of
a kernel or a helper: Python code that has that function's file, name and line numbers, and whose locals are its
variables. Each of its lines lets the interpreter run to the next statement. It calls nothing but C functions and other
stand-ins, so stepping never enters tilec.
"""

import ast
import collections
import contextlib
import functools
import operator
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilec.emulator.interpreter.debugging import as_users
from tilec.emulator.interpreter.program import Meaning, Program, meaning_of
from tilec.errors import SourceLocation
from tilec.ir.declare import Op
from tilec.ir.locations import source_location
from tilec.ir.ops import Breakpoint, Line, Watch
from tilec.ir.semantics import Array
from tilec.ir.traverse import walk

_END, _RETURN = object(), 0
# `...` is replaced by what the stand-ins share. Code with no line of its own is not seen by a debugger.
_LOOP = "while True: pass"
_LINE = """
if (...).line == {line}:
    (...).consume((...).map((...).call, (...).iter((...).next_action, (...).end)), 0)
    if not (...).line: break
"""


class _Function(NamedTuple):
    file: str
    name: str
    first_line: int


@dataclass(eq=False)
class _Frame:
    function: _Function
    call: int
    line: int = 0
    variables: dict[str, Any] = field(default_factory=dict)


class _Abandoned(BaseException):
    """Ends the interpreter's thread, once the user has quit the debugger."""


def lines_of(kernel: Op) -> dict[_Function, frozenset[int]]:
    """Empty unless the kernel has a breakpoint."""
    found = collections.defaultdict(set)
    for op in walk(kernel, Line):
        found[_function_of(op)].add(_place(op).line)
    return {function: frozenset(lines) for function, lines in found.items()}


def _place(op: Op) -> SourceLocation:
    return source_location(op) or SourceLocation("<unknown>", 1)


def _function_of(op: Line) -> _Function:
    return _Function(_place(op).file, op.function, op.first_line)


def _parsed(text: str, line: int) -> Any:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    return statement


@functools.lru_cache(maxsize=64)
def _stand_in(function: _Function, lines: frozenset[int]) -> CodeType:
    loop = _parsed(_LOOP, -1)
    loop.body = []
    for line in sorted(lines):
        branch = _parsed(_LINE.format(line=line), line - function.first_line)
        for node in (branch, *ast.walk(branch.test)):
            vars(node).update(lineno=-1, end_lineno=-1)
        loop.body.append(branch)
    code = compile(ast.Module([loop], []), function.file, "exec")
    # A module starts one line above its first, and a function on it. Byte 1 of the table is that step, of -1.
    table = code.co_linetable[:1] + b"\0" + code.co_linetable[2:]
    code = code.replace(co_firstlineno=function.first_line, co_linetable=table)
    return code.replace(co_name=function.name, co_qualname=function.name)


class Session:
    """Of one launch."""

    def __init__(self, lines: dict[_Function, frozenset[int]]) -> None:
        self._lines = lines
        self._actions: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._resumptions: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._resume = functools.partial(self._resumptions.put, True)
        functions = {"consume": collections.deque, "map": map, "call": operator.call, "iter": iter}
        self._shared = _Shared(**functions, next_action=self._actions.get, end=_END, line=_RETURN)
        self._shown: list[_Frame] = []
        self._stacks: dict[tuple[int, int, int], list[_Frame]] = collections.defaultdict(list)
        self._watched: list[tuple[str, Any]] = []
        self._failure: BaseException | None = None

    def run(self, interpret: Callable[[], None]) -> None:
        thread = threading.Thread(target=self._interpret, args=[interpret], daemon=True)
        thread.start()
        try:
            collections.deque(map(operator.call, iter(self._actions.get, _END)), 0)
        finally:
            self._resumptions.put(False)
        thread.join()
        if self._failure:
            raise self._failure

    def _interpret(self, interpret: Callable[[], None]) -> None:
        with contextlib.suppress(_Abandoned):
            try:
                interpret()
            except Exception as error:
                self._failure = error
            self._show([])
            self._actions.put(_END)

    def _have(self, action: Any) -> None:
        """Gives the innermost stand-in an action, and waits until some stand-in is inside a line again."""
        self._actions.put(action)
        self._actions.put(self._resume)
        if not self._resumptions.get():
            raise _Abandoned

    def _show(self, stack: list[_Frame]) -> None:
        """Programs that wait for one another take turns, so the stack may be another program's."""
        while self._shown != stack[: len(self._shown)]:
            self._shown.pop()
            self._shared.line = _RETURN
            self._have(_END)
        if stack and len(self._shown) == len(stack):
            self._shared.line = stack[-1].line
            self._have(_END)
        for frame in stack[len(self._shown) :]:
            self._shown.append(frame)
            self._shared.line = frame.line
            code = _stand_in(frame.function, self._lines[frame.function])
            code = code.replace(co_consts=tuple(self._shared if x is ... else x for x in code.co_consts))
            self._have(functools.partial(exec, code, _globals_of(frame.function.file), frame.variables))

    def watch(self, path: str, value: Any) -> None:
        self._watched.append((path, value))

    def reach(self, program: Program, entered: _Frame, depth: int, names: list[str]) -> None:
        stack = self._stacks[program.id]
        is_running = len(stack) > depth and stack[depth].call == entered.call
        stack[depth:] = [frame := stack[depth] if is_running else entered]
        frame.line = entered.line
        for name in frame.variables.keys() - names:
            del frame.variables[name]
        frame.variables.update({"program_id": program.id} | frame.variables | dict(_assembled(self._watched)))
        self._watched = []
        self._show(stack)

    def stop(self) -> None:
        self._have(breakpoint)


class _Shared(SimpleNamespace):
    """It stands among a code object's constants, which must be hashable."""

    __hash__ = object.__hash__  # type: ignore[assignment]


@functools.cache
def _globals_of(file: str) -> dict[str, Any]:
    modules = (vars(module) for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    return next((names for names in modules if names.get("__file__") == file), {"np": np})


def _assembled(parts: list[tuple[str, Any]], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Variables, or the parts of one, from their paths."""
    for path, value in parts:
        if path.startswith(prefix) and "." not in (key := path.removeprefix(prefix)):
            inner = dict(_assembled(parts, f"{path}.")) if type(value) is tuple else {}
            yield key, tuple(inner.values()) if "0" in inner else SimpleNamespace(**inner) if inner else value


class _Text(str):
    """A constant that is no literal."""

    def __repr__(self) -> str:
        return str(self)


@meaning_of(Watch)
def _watch(op: Watch) -> Meaning:
    path, is_unsigned, constant = op.path, op.unsigned, _Text(op.text)
    with contextlib.suppress(ValueError, SyntaxError):
        constant = ast.literal_eval(op.text)

    def run(program: Program, *values: Array) -> Sequence[Array]:
        program.debugger.watch(path, as_users(values[0].copy(), is_unsigned) if values else constant)
        return ()

    return run


@meaning_of(Line)
def _line(op: Line) -> Meaning:
    frame, depth, names = (_function_of(op), op.call, _place(op).line), op.depth, op.variables.split()
    return lambda program: program.debugger.reach(program, _Frame(*frame), depth, names) or ()


@meaning_of(Breakpoint)
def _breakpoint(op: Breakpoint) -> Meaning:
    return lambda program: program.debugger.stop() or ()
