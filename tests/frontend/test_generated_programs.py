"""Random scalar programs, full of branches, loops and early exits, mean the same compiled as they do in Python."""

import random
import types

import numpy as np
import pytest

import tilec
import tilec.language as tl

VARIABLES = ["a", "b", "c"]


class Generator:
    """Values stay small and are never negative, so that Python's integers and int32 agree."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0

    def number(self, names, depth=2):
        if depth == 0 or self.random.random() < 0.3:
            return self.random.choice([*names, str(self.random.randrange(6))])
        x, y = self.number(names, depth - 1), self.number(names, depth - 1)
        forms = [
            f"({x} + {y})",
            f"({x} * {y} % 23)",
            f"({x} ^ {y})",
            f"min({x}, {y})",
            f"({x} or {y})",
            f"({x} and {y})",
        ]
        return self.random.choice([*forms, f"({x} if {self.test(names, 0)} else {y})", f"({x} // ({y} + 1))"])

    def test(self, names, depth=1):
        x, y, z = (self.number(names, depth) for _ in range(3))
        forms = [
            f"{x} < {y}",
            f"{x} % 2 == 0",
            f"{x} <= {y} < {z}",
            f"not {x}",
            f"{x} in (1, {y})",
            f"{y} and {x} % ({y} or 1)",
        ]
        return self.random.choice([*forms, f"{x} > 2 or {y} == {z}"])

    def loop(self, names, depth):
        self.loops += 1
        i, bound = f"i{self.loops}", f"{self.number(names, 1)} % 5"
        step = f"({self.random.choice(VARIABLES)} % 2 * 4 - 2)"
        heads = [
            [f"for {i} in range({bound}):"],
            [f"for {i} in range({bound}, 0, -2):"],
            [f"for {i} in range(4, {bound} * 2, {step}):"],
            [f"for {i} in tl.static_range(2):"],
            [f"{i} = 0", f"while {i} < {bound}:", f"    {i} += 1"],
        ]
        lines = self.random.choice(heads) + self.block([*names, i], depth - 1, True)
        return lines + (["else:", *self.block(names, 0, False)] if self.random.random() < 0.2 else [])

    def statement(self, names, depth, in_loop):
        kind = self.random.random()
        if depth == 0 or kind < 0.3:
            first, second = self.random.sample(VARIABLES, 2)
            return [f"{first}, {second} = ({self.number(names)} + {second}) % 50, {first}"]
        if kind < 0.55:
            return self.loop(names, depth)
        lines = [f"if {self.test(names)}:", *self.block(names, depth - 1, in_loop)]
        return lines + (["else:", *self.block(names, depth - 1, in_loop)] if self.random.random() < 0.4 else [])

    def block(self, names, depth, in_loop, length=2):
        lines = [line for _ in range(self.random.randint(1, length)) for line in self.statement(names, depth, in_loop)]
        if depth < 3 and self.random.random() < 0.3:
            lines.append(self.random.choice(["return a + 100, b, c", *["break", "continue"] * in_loop]))
        return [f"    {line}" for line in lines]

    def function(self):
        return "\n".join(["def program(a, b, c):", *self.block(VARIABLES, 3, False, 4), "    return a, b, c", ""])


@tilec.jit
def run_on_rows(rows, PROGRAM: tl.constexpr):
    row = rows + tl.program_id(0) * 3
    for i, result in enumerate(PROGRAM(tl.load(row), tl.load(row + 1), tl.load(row + 2))):
        tl.store(row + i, result)


@pytest.mark.parametrize("seed", range(40))
def test_a_generated_program(backend, define, rng, seed):
    text = Generator(seed).function()
    as_python = define(text, tl=types.SimpleNamespace(static_range=range))["program"]
    rows = rng.integers(0, 8, (12, 3), np.int32)
    expected = [list(as_python(*row)) for row in rows.tolist()]
    run_on_rows[(len(rows),)](rows, tilec.jit(define(text)["program"]))
    assert rows.tolist() == expected, text
