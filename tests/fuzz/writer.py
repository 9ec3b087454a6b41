"""Collects a kernel's lines, parameters and helpers."""

import collections
import textwrap
from contextlib import contextmanager

from tests.fuzz.dtypes import I8, I16, I32, I64, U8, U16, U32, U64
from tests.fuzz.harness import Buffer

TRAILING_BAND = 32
"""Elements at the end of an output that no kernel writes. Unlike the guard bands, they are copied to a GPU too."""
SIGNED = {U32: I32, U64: I64, U16: I16, U8: I8}


def round_up(number, multiple):
    return -(-number // multiple) * multiple


class Writer:
    def __init__(self, choices, audit=False, crowded=False):
        self.choices = choices
        self.audit = audit
        """Whether kernels assert what the generator believes about their values."""
        self.crowded = crowded
        """Whether grids may be larger than a GPU holds at once."""
        self.num_warps = 4
        self.options = {}
        """Launch options that replace the drawn ones."""
        self.arguments = {}
        self.helpers = {}
        self._annotations = {}
        self._prologue = []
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
        self._annotations |= dict.fromkeys(given, "tl.constexpr")
        self.arguments.update(given)

    def typed(self, name, number, dtype):
        self._annotations[name] = dtype
        return self.argument(name, number)

    def size(self, name, number):
        """A named int32, known at run time or, less often, at compile time. A few arrive unsigned, and are cast."""
        kind = self.choices.weighted({"plain": 36, "constant": 10, "unsigned": 4})
        if kind == "constant":
            self.constexprs(**{name: number})
        elif kind == "unsigned":
            fitting = [dtype for dtype, signed in SIGNED.items() if -signed.limit - 1 <= number <= signed.limit]
            dtype = self.choices.pick(U32, *fitting)
            self._prologue.append(f"    {name} = {name}.to({SIGNED[dtype]}){'.to(tl.int32)' * (dtype != U32)}")
            return self.typed(name, number % (dtype.limit + 1), dtype)
        return self.argument(name, number)

    def many(self, few, many, chance):
        """A count of programs. The simulator has at most four blocks, so `few` is enough there."""
        if not self.choices.chance(chance):
            return few
        if self.choices.chance(0.7):
            self.options["persistent"] = True
        return many if self.crowded else few

    def number(self, number, prefix="n"):
        """A literal, or a new parameter that holds it."""
        return self.size(self.name(prefix), number) if self.choices.chance(0.4) else str(number)

    def input(self, name, dtype, size, bound=7, skewed=0.2, **tolerance):
        skew = self.choices.integer(1, 15) if self.choices.chance(skewed) else 0
        return self.argument(name, Buffer(dtype.numpy, max(size, 1), bound, skew, **tolerance))

    def output(self, name, dtype, size, **details):
        return self.input(name, dtype, size + TRAILING_BAND, **details)

    def source(self):
        parameters = ", ".join(
            f"{name}:{self._annotations[name]}" if name in self._annotations else name for name in self.arguments
        )
        header = textwrap.fill(f"def kernel({parameters})", 100, subsequent_indent=" " * 11).replace(":", ": ")
        kernel = "\n".join([f"{header}:", *self._prologue, *(self._lines or ["    pass"])])
        return "\n\n".join(f"@tilec.jit\n{function}\n" for function in [*self.helpers.values(), kernel])
