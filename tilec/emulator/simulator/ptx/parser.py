"""Splits inline PTX into statements and operands."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import TypeAlias

from tilec.emulator.simulator.values import split_top_level


@dataclass(frozen=True)
class Address:
    """`[base + offset]`, or `[map, {coordinates}]`."""

    base: str
    offset: int = 0
    coordinates: tuple[str, ...] = ()


Operand: TypeAlias = str | tuple[str, ...] | Address
"""A register or a literal, a `{vector}` or a `pair|of` them, or an address."""


@dataclass(frozen=True)
class Statement:
    text: str
    labels: tuple[str, ...]
    guard: str | None
    parts: tuple[str, ...]
    """The instruction's name, split at its dots. Empty for a declaration or a lone label."""
    operands: tuple[Operand, ...]

    def has(self, *modifiers: str) -> bool:
        return any(modifier in self.parts for modifier in modifiers)


_LABEL = r"[\w$%]+:(?!:)"
_STATEMENT = re.compile(rf"((?:[\s{{}}]|{_LABEL})*)(?:@(!?[\w$%]+)\s+)?([\w.:]*)(.*)", re.DOTALL)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> tuple[Statement, ...]:
    text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
    text = re.sub(r"\$\{(\d+)(?::\w+)?\}", r"$\1", text).replace("${:uid}", "")
    return tuple(_statement(piece) for piece in text.split(";"))


def _statement(text: str) -> Statement:
    match = _STATEMENT.fullmatch(text)
    assert match is not None, "every part of the pattern is optional"
    prefix, guard, name, operands = match.groups()
    labels = tuple(label[:-1] for label in re.findall(_LABEL, prefix))
    shown = " ".join(text[len(prefix) :].split())
    if not shown or name.startswith("."):
        return Statement(shown, labels, None, (), ())
    parsed = tuple(map(_operand, split_top_level(operands, "{[", "}]")))
    return Statement(shown if len(shown) < 120 else f"{name} ...", labels, guard, tuple(name.split(".")), parsed)


def _operand(text: str) -> Operand:
    text = "".join(text.split())
    if match := re.fullmatch(r"\[([\w$%]+),\{(.*)\}\]", text):
        return Address(match[1], coordinates=tuple(match[2].split(",")))
    if match := re.fullmatch(r"\[([\w$%]+)(?:\+?(-?(?:0x[\da-fA-F]+|[1-9]\d*|0)))?\]", text):
        return Address(match[1], int(match[2] or "0", 0))
    if text.startswith("{"):
        return tuple(text[1:-1].split(","))
    return tuple(text.split("|")) if "|" in text else text
