"""Collects a kernel's lines, parameters and helpers."""

import collections
import textwrap
from contextlib import contextmanager

from tests.fuzz.harness import Buffer

TRAILING_BAND = 32
"""Elements at the end of an output that no kernel writes. Unlike the guard bands, they are copied to a GPU too."""


def round_up(number, multiple):
    return -(-number // multiple) * multiple


class Writer:
    def __init__(self, choices, audit=False):
        self.choices = choices
        self.audit = audit
        """Whether kernels assert what the generator believes about their values."""
        self.num_warps = 4
        self.arguments = {}
        self.helpers = {}
        self._constexprs = set()
        self._lines = []
        self._depth = 1
        self._counts = collections.Counter()

    def line(self, *lines):
        self._lines += ["    " * self._depth + line for line in lines]

    @contextmanager
    def block(self, header):
        self.line(f"{header}:")
        self._depth += 1
        length = len(self._lines)
        yield
        if len(self._lines) == length:
            self.line("pass")
        self._depth -= 1

    def name(self, prefix):
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def assign(self, prefix, expression):
        name = self.name(prefix)
        self.line(f"{name} = {expression}")
        return name

    def argument(self, name, given):
        self.arguments[name] = given
        return name

    def constexprs(self, **given):
        self._constexprs.update(given)
        self.arguments.update(given)

    def size(self, name, number):
        """A named number, known at run time or, less often, at compile time."""
        if self.choices.chance(0.2):
            self._constexprs.add(name)
        return self.argument(name, number)

    def number(self, number, prefix="n"):
        """A literal, or a new parameter that holds it."""
        return self.size(self.name(prefix), number) if self.choices.chance(0.4) else str(number)

    def input(self, name, dtype, size, bound=7, skewed=0.2, **tolerance):
        skew = self.choices.integer(1, 15) if self.choices.chance(skewed) else 0
        return self.argument(name, Buffer(dtype.numpy, max(size, 1), bound, skew, **tolerance))

    def output(self, name, dtype, size, **details):
        return self.input(name, dtype, size + TRAILING_BAND, **details)

    def source(self):
        parameters = ", ".join(f"{name}:tl.constexpr" if name in self._constexprs else name for name in self.arguments)
        header = textwrap.fill(f"def kernel({parameters})", 100, subsequent_indent=" " * 11).replace(":", ": ")
        kernel = "\n".join([f"{header}:", *(self._lines or ["    pass"])])
        return "\n\n".join(f"@tilec.jit\n{function}\n" for function in [*self.helpers.values(), kernel])
