"""An e-graph of all that the axioms make equal to a target. It prunes the search, and proves what is found."""

import functools
import itertools
import time
from collections.abc import Hashable
from typing import Any, NamedTuple

from tilec.errors import Error
from tilec.superopt.axioms import Axiom, Pattern, axioms
from tilec.superopt.terms import BINARY, FOLDS, UNARY, Term, walk

_MOST_NODES = 4000
_MOST_EXPANDED_NODES = 1500
_ONE = Term("constant", detail=1.0)

# An axis or a parallel dimension is one bit, and `axes` is the set of those that a tensor has.
_SCHEMA = """
(datatype T (Leaf i64 i64) (Unary String T) (Binary String T T) (Fold String i64 T) (Matmul i64 T T)
  (Part T i64 i64) (Comb T i64 i64) (Repl T i64) (Pick T i64) (Red T i64) (Top T i64))
(function axes (T) i64 :merge old)
(function named (i64) T :merge old)
(ruleset shapes) (ruleset algebra) (ruleset expansion) (ruleset parallel)
(rule ((= e (Leaf n x))) ((set (axes e) x)) :ruleset shapes)
(rule ((= e (Unary f s)) (= x (axes s))) ((set (axes e) x)) :ruleset shapes)
(rule ((= e (Binary g s t)) (= x (axes s)) (= y (axes t))) ((set (axes e) (| x y))) :ruleset shapes)
(rule ((= e (Fold f a s)) (= x (axes s))) ((set (axes e) (^ x a))) :ruleset shapes)
(rule ((= e (Matmul a s t)) (= x (axes s)) (= y (axes t))) ((set (axes e) (^ (| x y) a))) :ruleset shapes)
""" + "\n".join(
    f"(rule ((= e ({call})) (= x (axes s))) ((set (axes e) (^ x p))) :ruleset shapes)"
    for call in ("Part s a p", "Comb s a p", "Repl s p", "Pick s p", "Red s p", "Top s p")
)
_CONDITIONS = {
    "in": "(!= 0 (& {0} (axes {1})))",
    "not in": "(= 0 (& {0} (axes {1})))",
    "within": "(= (axes {1}) (| (axes {0}) (axes {1})))",
    "not within": "(!= (axes {1}) (| (axes {0}) (axes {1})))",
    "!=": "(!= {0} {1})",
}


class Node(NamedTuple):
    """An operator on classes of equal terms, and the class of its result."""

    op: str
    detail: Any
    operands: tuple[Hashable, ...]
    result: Hashable


class Prover:
    def __init__(self, target: Term, deadline: float) -> None:
        try:
            from egglog import bindings
        except ImportError:
            raise Error("the search needs egglog: pip install 'tilec[superopt]'") from None
        self._graph, self._failure = bindings.EGraph(), bindings.EggSmolError
        self._leaves, self._bits, self._names = {_ONE: 0}, dict[str, int](), itertools.count()
        self._run(_rules())
        self._add(target)
        if self._saturate("(run algebra)", _MOST_NODES, deadline):
            self._run("(push)")
            if not self._saturate("(run expansion) (run algebra)", _MOST_EXPANDED_NODES, deadline):
                self._run("(pop)")
        self.target, self.nodes = self._contents()
        """The target's class, and every operator in every term that was found equal to it."""

    def proves(self, term: Term) -> bool:
        """Whether the axioms make this term, which may hold parallel operators, equal to the target."""
        name = self._add(term)
        self._run("(run-schedule (saturate (saturate shapes) parallel))")
        try:
            self._run(f"(check (= (named 0) (named {name})))")
        except self._failure:
            return False
        return True

    def _run(self, text: str) -> Any:
        return self._graph.run_program(*self._graph.parse_program(text))

    def _saturate(self, steps: str, most_nodes: int, deadline: float) -> bool:
        while time.monotonic() < deadline:
            ran, size = self._run(f"(run-schedule (saturate shapes) {steps} (saturate shapes)) (print-size)")
            if sum(rows for name, rows in size.sizes if name != "axes") > most_nodes:
                break
            if not ran.report.updated:
                return True
        return False

    def _add(self, root: Term) -> int:
        """A rule builds it, since a rule's variables let subterms be shared."""
        name, variables, actions = next(self._names), dict[Term, str](), []
        for term in walk(root):
            variables[term] = f"v{len(variables)}"
            actions.append(f"(let {variables[term]} {self._call(term, [variables[arg] for arg in term.args])})")
        actions.append(f"(set (named {name}) {variables[root]})")
        self._run(f"(ruleset add{name}) (rule () ({' '.join(actions)}) :ruleset add{name}) (run add{name} 1)")
        return name

    def _call(self, term: Term, args: list[str]) -> str:
        if not args:
            return f"(Leaf {self._leaves.setdefault(term, len(self._leaves))} {sum(map(self._bit, sorted(term.axes)))})"
        if isinstance(term.detail, tuple):
            return _spelled(term.op, [*args, *(str(self._bit(name)) for name in term.detail)])
        return _spelled(term.op, [str(self._bit(term.detail)), *args] if term.detail else args)

    def _bit(self, name: str) -> int:
        return self._bits.setdefault(name, 1 << len(self._bits))

    def _contents(self) -> tuple[Hashable, list[Node]]:
        tables, number, text = self._graph.freeze().functions, self._graph.value_to_i64, self._graph.value_to_string
        leaves, axes = list(self._leaves), {bit: name for name, bit in self._bits.items()}
        numbers: dict[Hashable, int] = {}

        def node(op: str, detail: Any, operands: Any, row: Any) -> Node:
            *inputs, output = (numbers.setdefault(each, len(numbers)) for each in (*operands, row.output))
            return Node(op, detail, tuple(inputs), output)

        nodes = []
        for row in tables["Leaf"].rows:
            leaf = leaves[number(row.inputs[0])]
            nodes.append(node(leaf.op, leaf.detail, (), row))
        for row in (*tables["Unary"].rows, *tables["Binary"].rows):
            nodes.append(node(text(row.inputs[0]), None, row.inputs[1:], row))
        for row in tables["Fold"].rows:
            nodes.append(node(text(row.inputs[0]), axes[number(row.inputs[1])], row.inputs[2:], row))
        for row in tables["Matmul"].rows:
            nodes.append(node("matmul", axes[number(row.inputs[0])], row.inputs[1:], row))
        return numbers[tables["named"].rows[0].output], nodes


@functools.cache
def _rules() -> str:
    return "\n".join([_SCHEMA, *map(_rewrite, axioms())])


def _rewrite(axiom: Axiom) -> str:
    conditions = " ".join(_CONDITIONS[each.relation].format(each.subject, each.object) for each in axiom.conditions)
    return f"(rewrite {_pattern(axiom.left)} {_pattern(axiom.right)} :when ({conditions}) :ruleset {axiom.section})"


def _pattern(pattern: Pattern) -> str:
    return pattern if isinstance(pattern, str) else _spelled(pattern[0], list(map(_pattern, pattern[1:])))


def _spelled(op: str, operands: list[str]) -> str:
    variables = {"f": "Unary f", "g": "Binary g", "fold": "Fold fold", "one": "Leaf 0 0"}
    kind = "Unary" if op in UNARY else "Binary" if op in BINARY else "Fold" if op in FOLDS else None
    head = f'{kind} "{op}"' if kind else variables.get(op, op.capitalize())
    return f"({head} {' '.join(operands)})"
