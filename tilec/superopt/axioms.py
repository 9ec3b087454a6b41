"""Reads `axioms.txt`."""

import functools
from importlib import resources
from typing import Any, NamedTuple

import lark

_GRAMMAR = r"""
start: section+
section: "[" NAME "]" axiom+
axiom: LABEL sum ARROW sum ("if" condition ("," condition)*)?
condition: NAME RELATION NAME
?sum: product | sum "+" product -> add | sum "-" product -> subtract
?product: atom | product "*" atom -> multiply | product "/" atom -> divide
?atom: NAME | "1" -> one | NAME "(" sum ("," sum)* ")" -> call | "(" sum ")"
LABEL.2: /[a-z-]+:/
ARROW.2: "->" | "="
RELATION: /(not )?(within|in)|!=/
NAME: /[a-z]+/
%ignore /\s+|#.*/
"""

Pattern = str | tuple[Any, ...]
"""A variable, or an operator followed by its operands."""


class Condition(NamedTuple):
    subject: str
    relation: str
    object: str


class Axiom(NamedTuple):
    """One direction of an equation."""

    section: str
    name: str
    left: Pattern
    right: Pattern
    conditions: tuple[Condition, ...]


@functools.cache
def axioms() -> tuple[Axiom, ...]:
    text = resources.files("tilec.superopt").joinpath("axioms.txt").read_text()
    found = []
    sections: Any = lark.Lark(_GRAMMAR, parser="lalr").parse(text).children
    for section, *equations in (each.children for each in sections):
        for label, left, arrow, right, *conditions in (each.children for each in equations):
            stated = tuple(Condition(*map(str, condition.children)) for condition in conditions)
            found.append(Axiom(str(section), label[:-1], _pattern(left), _pattern(right), stated))
            if arrow == "=":
                found.append(Axiom(str(section), f"{label[:-1]}-back", _pattern(right), _pattern(left), stated))
    return tuple(found)


def _pattern(node: Any) -> Pattern:
    if isinstance(node, lark.Token):
        return str(node)
    operands = tuple(map(_pattern, node.children))
    return operands if node.data == "call" else (str(node.data), *operands)
