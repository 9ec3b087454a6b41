"""Python's statements."""

import ast
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from tilec import language as tl
from tilec.errors import CompilationError
from tilec.frontend.branches import CHOSEN, FALSE, LEFT, RESULT, RETURNED, RUNNING, STOPPED, TRUE, Branch
from tilec.frontend.diagnostics import unsupported
from tilec.frontend.emission import Emission
from tilec.frontend.expressions import Expressions
from tilec.frontend.lists import appended_to
from tilec.frontend.loops import Counter, Loop
from tilec.frontend.reads import Reads
from tilec.frontend.scope import UNASSIGNED, Position, Scope, Undefined
from tilec.frontend.structure import settle
from tilec.language.function import is_constexpr
from tilec.language.program import HINTS
from tilec.language.values import describe, tensor

Pending = deque[ast.stmt]


@dataclass
class _Enclosing:
    carried: Collection[str] | None
    """The variables that outlive a trip; None for all of them."""
    has_break: bool = False


class Statements(Expressions):
    """Reads the body of one inlined call."""

    def __init__(self, emission: Emission, scope: Scope, reads: Reads, call: Callable[..., Any]) -> None:
        super().__init__(emission, scope, reads, call)
        self._loops: list[_Enclosing] = []

    def read_function(self) -> Any:
        """Gives what the function returns."""
        tree = self.scope.function.tree
        self.scope.layers[-1].update(RUNNING)
        self._run([*tree.body, ast.copy_location(ast.Return(None), tree)])
        return self.scope[RESULT]

    def _run(self, statements: Iterable[ast.stmt]) -> None:
        pending, emission = deque(statements), self.emission
        outer = emission.position
        while pending and not self.scope[STOPPED].known:
            if self.scope[STOPPED].known is None:
                self._unless(self.scope[STOPPED], lambda: self._run(pending))
                break
            node = pending.popleft()
            emission.position = Position(self.scope, node)
            emission.count_step()
            if emission.mark:
                emission.mark(self.scope, node)
            if isinstance(node, ast.If):
                self._if(node, pending)
            else:
                getattr(self, f"_{type(node).__name__}", unsupported)(node)
        emission.position = outer

    def _join(self, branch: Branch) -> None:
        branch.join(self._loops[-1].carried if self._loops else ())

    def _unless(self, exited: tensor, read: Callable[[], None]) -> None:
        """Reads code that an earlier exit skips."""
        if exited.known is not None:
            if not exited.known:
                read()
            return
        branch = Branch(self.emission, self.scope, exited)
        if exited is self.scope[STOPPED]:
            branch.then.assigned.update(
                {STOPPED: TRUE} if self._loops else dict.fromkeys((STOPPED, LEFT, RETURNED), TRUE)
            )
        with branch.otherwise.reading():
            self.scope.layers[-1].update(RUNNING)
            read()
        self._join(branch)

    def _if(self, node: ast.If, pending: Pending) -> None:
        condition = self.condition_of(self.evaluate(node.test))
        if condition.known is not None:
            pending.extendleft(reversed(node.body if condition.known else node.orelse))
            return
        branch = Branch(self.emission, self.scope, condition)
        for arm, body in ((branch.then, node.body), (branch.otherwise, node.orelse)):
            with arm.reading():
                self._run(body)
        if branch.then.has_stopped != branch.otherwise.has_stopped:
            # Only one arm reaches the statements that follow, so they belong in it.
            with (branch.otherwise if branch.then.has_stopped else branch.then).reading():
                self._run(pending)
            pending.clear()
        self._join(branch)

    def _Pass(self, node: ast.Pass) -> None:
        """Has no effect."""

    def _Expr(self, node: ast.Expr) -> None:
        subject: Any = node.value
        if (target := appended_to(node)) and type(items := self.evaluate(target)) is tuple:
            given = self.evaluate(subject.args[0])
            added = (given,) if subject.func.attr == "append" else self.items_of(given)
            self.update_list(target, (*items, *settle(added)))
            return
        value = self.evaluate(subject)
        # A hint that stands alone, as `tl.multiple_of(x, 16)` may, applies to the variable from here on.
        while isinstance(subject, ast.Call) and subject.args and self._is_hint(subject.func):
            subject = subject.args[0]
            if isinstance(subject, ast.Name) and isinstance(value, tensor) and subject.id in self.scope.layers[-1]:
                self.scope[subject.id] = value

    def _is_hint(self, function: ast.expr) -> bool:
        is_path = isinstance(function.value if isinstance(function, ast.Attribute) else function, ast.Name)
        return is_path and self.evaluate(function) in HINTS

    def _Assign(self, node: ast.Assign) -> None:
        value = settle(self.evaluate(node.value))
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            value = self.evaluate(node.value)
            self.assign(node.target, value if is_constexpr(ast.unparse(node.annotation)) else settle(value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        self.assign(node.target, settle(self.apply(node.op, self.evaluate(node.target), self.evaluate(node.value))))

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self.evaluate(target)
            for name in target.elts if isinstance(target, ast.Tuple) else [target]:
                self.assign(name, Undefined(f"was deleted at line {node.lineno}"))

    def _Assert(self, node: ast.Assert) -> None:
        holds = self.evaluate(node.test)
        message = self.evaluate(node.msg) if node.msg else ast.unparse(node.test)
        tl.device_assert(self.truth_of(holds), message)

    def _Return(self, node: ast.Return) -> None:
        value = settle(self.evaluate(node.value)) if node.value else None
        if value is not None and self.scope.caller is None:
            raise CompilationError(f"a kernel cannot return {describe(value)}; write its results with tl.store")
        self.scope.layers[-1].update({STOPPED: TRUE, LEFT: TRUE, RETURNED: TRUE, RESULT: value})

    def _Break(self, node: ast.Break) -> None:
        self._loops[-1].has_break = True
        self.scope.layers[-1].update({STOPPED: TRUE, LEFT: TRUE})

    def _Continue(self, node: ast.Continue) -> None:
        self.scope[STOPPED] = TRUE

    def _For(self, node: ast.For) -> None:
        numbers = self.evaluate(node.iter)
        if isinstance(numbers, tl.range):
            counter = Counter(numbers)

            def read_body(loop: Loop) -> None:
                self.assign(node.target, counter.index(loop.count))
                self._read_trip(loop)

            loop = self._read_loop(node, counter, counter.surely_runs, read_body)
            loop.emit_counted(counter)
        else:
            self._unroll(node, self.items_of(numbers))
        self._leave_loop(node)

    def _unroll(self, node: ast.For, items: tuple[Any, ...]) -> None:
        def read_trip() -> None:
            self.assign(node.target, item)
            self._run(node.body)

        self._loops.append(_Enclosing(None))
        for item in items:  # noqa: B007 - read_trip uses it
            self.scope[STOPPED] = self.scope[LEFT]
            self._unless(self.scope[LEFT], read_trip)
        self._loops.pop()

    def _read_loop(
        self, node: ast.For | ast.While, counter: Counter | None, surely_runs: bool, read_body: Callable[[Loop], None]
    ) -> Loop:
        """The body is read again until each variable ends a trip with the type that it starts with."""
        starts: dict[str, Any] = {}
        while True:
            loop = Loop(self.emission, self.scope, node, counter, starts, surely_runs)
            with loop.body.reading():
                read_body(loop)
            if not (revised := loop.close()):
                return loop
            starts |= revised

    def _read_trip(self, loop: Loop) -> _Enclosing:
        self._loops.append(_Enclosing(None if loop.keeps_locals else loop.carried))
        self._run([*loop.node.body, ast.copy_location(ast.Continue(), loop.node)])
        return self._loops.pop()

    def _While(self, node: ast.While) -> None:
        has_break = False

        def read_test() -> None:
            self.scope[CHOSEN] = self.condition_of(self.evaluate(node.test))

        def read_body(loop: Loop) -> None:
            nonlocal has_break
            has_break = self._read_trip(loop).has_break
            exits = {name: self.scope[name] for name in RUNNING}
            self.scope[CHOSEN] = self.scope[STOPPED] = FALSE
            self._unless(self.scope[LEFT], read_test)
            self.scope.layers[-1].update(exits)

        first = self.condition_of(self.evaluate(node.test))
        if first.known is not False:
            loop = self._read_loop(node, None, first.known is True, read_body)
            loop.emit_while(first, loop.body[CHOSEN])
            if isinstance(node.test, ast.Constant) and not has_break:
                result = None if self.scope[RESULT] is UNASSIGNED else self.scope[RESULT]
                self.scope.layers[-1].update({LEFT: TRUE, RETURNED: TRUE, RESULT: result})
        self._leave_loop(node)

    def _leave_loop(self, node: ast.For | ast.While) -> None:
        left = self.scope[LEFT]
        self.scope[STOPPED] = self.scope[LEFT] = self.scope[RETURNED]
        if node.orelse:
            self._unless(left, lambda: self._run(node.orelse))
