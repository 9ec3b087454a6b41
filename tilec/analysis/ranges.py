"""The least and the greatest value of an integer, read as signed. Arithmetic that may wrap has its type's whole range.

`program_id * 128 + i` wraps on a large enough grid, so little can be proved from types alone. A range may therefore
rest on checks, which are formulas that the launch must find not negative: here, `2**31 - 1 - (programs * 128 - 1)`.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.host import on_host
from tilec.analysis.induction import increments_of
from tilec.ir.cache import cached
from tilec.ir.declare import Trait
from tilec.ir.ops import Arange, GridQuery, ProgramId
from tilec.ir.traverse import applies, constant_of, owner_of, position_of, scalar_behind, sources_of
from tilec.ir.types import bits_of, is_tile, size_of
from tilec.ir.upstream import Arithmetic, For, Function, If, Select
from tilec.launch_plan import MAX_GRID, Formula, combined, size_of_formula

_DEEPEST = 100
_LONGEST_FORMULA = 400


@dataclass(frozen=True)
class Range:
    least: int
    most: int
    ceiling: Formula | None = None
    """An upper bound that the launch can work out. None where only the type bounds the value, as for what is loaded."""
    checks: frozenset[Formula] = frozenset()

    @staticmethod
    def between(least: int, most: int) -> Range:
        return Range(least, most, most)


def _whole(bits: int) -> Range:
    return Range(-(1 << (bits - 1)), (1 << (bits - 1)) - 1)


def _joined(operator: str, first: Range, second: Range, least: int, most: int) -> Range:
    """The range of an operator that is monotonic in both operands, with their ceilings and checks combined."""
    ceiling = None
    if first.ceiling is not None and second.ceiling is not None:
        if any(isinstance(each.ceiling, int) and abs(each.ceiling) >= 2**63 for each in (first, second)):
            return Range(least, most, None, first.checks | second.checks)  # Formulas are stored with 64-bit constants.
        ceiling = combined(operator, first.ceiling, second.ceiling)
        ceiling = ceiling if size_of_formula(ceiling) <= _LONGEST_FORMULA else None
    return Range(least, most, ceiling, first.checks | second.checks)


def _union(first: Range, second: Range) -> Range:
    return _joined("max", first, second, min(first.least, second.least), max(first.most, second.most))


def _minimum(first: Range, second: Range) -> Range:
    found = _joined("min", first, second, min(first.least, second.least), min(first.most, second.most))
    return found if found.ceiling is not None else replace(found, ceiling=first.ceiling or second.ceiling)


def _quotient(dividend: Range, divisor: int) -> Range:
    least, most = (abs(end) // divisor * (1 if end > 0 else -1) for end in (dividend.least, dividend.most))
    return _joined("div", dividend, Range.between(divisor, divisor), least, most)


def _limit(bounded: Range, bits: int) -> Formula | None:
    """The check that the ceiling fits the type."""
    return None if bounded.ceiling is None else combined("sub", _whole(bits).most, bounded.ceiling)


class Ranges:
    """Without `may_check`, a range holds for any launch."""

    def __init__(self, module: ir.Module, may_check: bool = False) -> None:
        self._module, self._may_check = module, may_check
        self._known: dict[tuple[ir.Value, bool], Range] = {}

    def __getitem__(self, value: ir.Value) -> Range:
        return self._range(value, self._may_check, 0)

    @functools.cached_property
    def _contiguity(self) -> Contiguity:
        return cached(Contiguity, self._module)

    def _range(self, value: ir.Value, optimistic: bool, depth: int) -> Range:
        """With `optimistic`, arguments and differences such as `tiles - first` are checked not to be negative."""
        whole = _whole(bits_of(value))
        if (value, optimistic) not in self._known and depth < _DEEPEST and bits_of(value) > 1:
            self._known[value, optimistic] = whole  # Ends the recursion through a carried value.
            found = self._derive(value, optimistic, depth + 1)
            if found is None or found.least < whole.least or found.most > whole.most:
                found = whole
            if found.least < 0 and self._may_check and not is_tile(value):
                found = self._from_launch(value, optimistic) or found
            self._known[value, optimistic] = found
        return self._known.get((value, optimistic), whole)

    def _from_launch(self, value: ir.Value, optimistic: bool) -> Range | None:
        if constant_of(value) is not None or (formula := on_host(value, per_program=True)) is None:
            return None
        op, whole = owner_of(value), _whole(bits_of(value))
        # `index - 1` is negative in the first program, so a check would only fail.
        is_likely = isinstance(op, Function) or (applies(op, "subi") and constant_of(op.rhs) is None)
        if optimistic and is_likely:
            return Range(0, whole.most, formula, frozenset([formula]))
        return replace(whole, ceiling=formula)

    def _derive(self, value: ir.Value, optimistic: bool, depth: int) -> Range | None:
        op, bits = owner_of(value), bits_of(value)

        def operands(optimistic: bool = optimistic) -> list[Range]:
            return [self._range(operand, optimistic, depth) for operand in op.operands]

        if (number := constant_of(value)) is not None:
            return Range.between(int(number), int(number))
        if isinstance(op, GridQuery):
            axis, is_id = op.axis, isinstance(op, ProgramId)
            return Range(1 - is_id, MAX_GRID[axis] - is_id, combined("sub", ("programs", axis), int(is_id)))
        if isinstance(op, Arange):
            return Range.between(op.start, op.start + size_of(value) - 1)
        if op.has(Trait.COPIES_ELEMENTS) or applies(op, "trunci"):
            return functools.reduce(_union, operands())
        if isinstance(op, Select | If):
            choices = [op.if_true, op.if_false] if isinstance(op, Select) else sources_of(value)
            return functools.reduce(_union, (self._range(choice, optimistic, depth) for choice in choices))
        if isinstance(op, For):
            return self._in_loop(value, op, optimistic, depth)
        if not isinstance(op, Arithmetic):
            return None
        if (name := op.operator) in ("extsi", "extui"):
            (source,) = operands(optimistic and name == "extsi")
            if name == "extui" and source.least < 0:
                return Range.between(0, 2 ** bits_of(op.lhs) - 1)
            return source if source.ceiling is not None else replace(source, ceiling=source.most)
        if name in ("addi", "muli"):
            left, right = operands()
            return self._add_or_mul(name[:3], left, right, bits)
        if name == "subi":
            left, right = operands(False)
            return Range(left.least - right.most, left.most - right.least, None, left.checks | right.checks)
        if name in ("maxsi", "andi"):  # One operand that is not negative is enough.
            left, right = operands(optimistic and max(each.least for each in operands(False)) < 0)
            if name == "maxsi":
                return replace(_union(left, right), least=max(left.least, right.least))
            natural = [each for each in (left, right) if each.least >= 0]
            return replace(min(natural, key=lambda each: each.most), least=0) if natural else None
        if name == "minsi":
            return _minimum(*operands())
        if name in ("ori", "xori") and min(each.least for each in operands()) >= 0:
            left, right = operands()
            return _joined("add", left, right, 0, (1 << max(left.most, right.most).bit_length()) - 1)
        if name in ("shli", "shrsi", "shrui", "divsi", "divui", "remsi", "remui"):
            return self._scaled(op, optimistic, depth)
        return None

    def _add_or_mul(self, operator: str, left: Range, right: Range, bits: int) -> Range:
        """A sum or a product, with a check against overflow if it needs one."""
        if operator == "add":
            ends = [left.least + right.least, left.most + right.most]
        else:
            ends = [a * b for a in (left.least, left.most) for b in (right.least, right.most)]
        found, whole = _joined(operator, left, right, min(ends), max(ends)), _whole(bits)
        if operator == "mul" and min(left.least, right.least) < 0:
            found = replace(found, ceiling=None)
        if found.most <= whole.most:
            return found if found.least >= whole.least else whole
        check = _limit(found, bits)
        if not self._may_check or min(left.least, right.least) < 0 or check is None or isinstance(check, int):
            return whole
        implied = {_limit(left, bits), _limit(right, bits)} if operator == "add" else set()
        return Range(found.least, whole.most, found.ceiling, found.checks - implied | {check})

    def _scaled(self, op: Arithmetic, optimistic: bool, depth: int) -> Range | None:
        """The range of a shift, a quotient or a remainder."""
        name, left, bits = op.operator, self._range(op.lhs, optimistic, depth), bits_of(op.result)
        fixed = self._range(op.rhs, False, depth)
        number = fixed.least if fixed.least == fixed.most and not fixed.checks else 0
        if name.startswith("sh"):
            if not 0 < number < bits:
                return replace(left, least=0) if left.least >= 0 and name != "shli" else None
            number = 1 << number
            if name == "shli":
                return self._add_or_mul("mul", left, Range.between(number, number), bits)
        if left.least < 0 and name.endswith("ui"):
            left = Range(0, 2**bits - 1)
        if name.startswith("rem"):
            if number > 0:
                return Range(max(min(left.least, 0), 1 - number), number - 1, number - 1, left.checks)
            divisor = on_host(scalar_behind(op.rhs)) if name == "remsi" else None
            size = None if divisor is None else combined("max", divisor, combined("sub", 0, divisor))
            return _minimum(left, Range(0, left.most, size)) if left.least >= 0 else None
        if number > 0:
            found = _quotient(left, number)  # A shift rounds down, where a division truncates.
            return replace(found, least=left.least // number) if name == "shrsi" else found
        right = self._range(op.rhs, optimistic, depth)
        if left.least < 0 or right.least < 0:
            return None
        divisor = on_host(scalar_behind(op.rhs))
        at_least = 1 if divisor is None else combined("max", divisor, 1)
        return _joined("div", left, replace(right, ceiling=at_least), 0, left.most)

    def _in_loop(self, value: ir.Value, loop: For, optimistic: bool, depth: int) -> Range | None:
        """The range of a loop's index, or of a carried value that grows on each trip."""
        start, stop = self._range(loop.start, optimistic, depth), self._range(loop.stop, False, depth)
        index = position_of(value) - isinstance(value.owner, ir.Block)
        if index < 0:
            # `k + i` cannot wrap if `k` is a multiple of the tile's extent, whatever was loaded as its bound.
            multiple = self._contiguity[value].divides_all if stop.ceiling is None else 1
            most = max((stop.most - 1) // multiple * multiple, start.least)
            return Range(start.least, most, stop.ceiling, start.checks | stop.checks)
        increments = increments_of(loop, index)
        if start.least < 0 or not increments or any(each.operator == "subi" for each in increments):
            return None
        step, bits = max(int(constant_of(loop.step) or 1), 1), bits_of(value)
        span = replace(_union(stop, Range.between(0, 0)), least=0, checks=start.checks | stop.checks)
        trips = _quotient(_joined("add", span, Range.between(step - 1, step - 1), 0, span.most + step - 1), step)
        found = self._range(loop.initial[index], optimistic, depth)
        for increment in increments:
            distance = self._add_or_mul("mul", trips, self._range(increment.amount, optimistic, depth), bits)
            found = self._add_or_mul("add", found, distance, bits)
        return found


def byte_range(conversion: Arithmetic, ranges: Ranges) -> tuple[int, int] | None:
    """The least and the greatest integer that it makes a float of, if they fit a byte, signed or not."""
    found, bits = ranges[conversion.lhs], bits_of(conversion.lhs)
    least, most = (0, 2**bits - 1) if found.least < 0 and conversion.operator == "uitofp" else (found.least, found.most)
    return (least, most) if bits >= 8 and ((least >= -128 and most < 128) or (least >= 0 and most < 256)) else None
