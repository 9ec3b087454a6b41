"""PTX instructions with no effects: moves, arithmetic, comparisons and conversions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from tilec.emulator.simulator.instructions import numerics
from tilec.emulator.simulator.instructions.numerics import Function
from tilec.emulator.simulator.ptx.parser import Statement
from tilec.emulator.simulator.ptx.scope import TYPES, Handler, Scope, names, type_names
from tilec.emulator.simulator.values import (
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I1,
    I32,
    SIGNED,
    UNSIGNED,
    DType,
    Lanes,
    Unsupported,
    unsigned,
)

_FP8_PAIRS = {"e4m3x2": E4M3, "e5m2x2": E5M2}
_CONVERTIBLE = {**TYPES, **_FP8_PAIRS}
_ROUND_TO_INTEGER: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_LOGIC: dict[str, Function] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def _allow_only(statement: Statement, *allowed: str) -> None:
    """A modifier that is not understood is an error, never a silently different result."""
    for part in statement.parts[1:]:
        if part not in TYPES and part not in allowed:
            raise Unsupported(f"the modifier .{part}")


def _clamp_to_unit(x: Lanes) -> Lanes:
    return np.fmin(np.fmax(x, x.dtype.type(0)), x.dtype.type(1))


def _then(first: Function, second: Function) -> Function:
    return lambda *operands: second(first(*operands))


def _for_type(function: Function, type_name: str) -> Function:
    """Registers are held signed, so the operands of a `.u` or `.b` instruction are reinterpreted."""
    if type_name[0] == "s" or TYPES[type_name].kind != "i":
        return function

    def apply(*operands: Lanes) -> Lanes:
        result = function(*map(unsigned, operands))
        return result if result.dtype == I1 else result.view(SIGNED[result.itemsize])

    return apply


def _apply(scope: Scope, statement: Statement, function: Function, *, last_is_count: bool = False) -> None:
    """An instruction whose operands and result all have its type. A count of bits is always 32 bits wide."""
    type_name = type_names(statement)[-1]
    dtype, count = TYPES[type_name], 2 if type_name.endswith("x2") else 1
    target, *sources = statement.operands
    values = [scope.read_packed(source, dtype, count) for source in sources]
    if last_is_count:
        values[-1] = (scope.read(sources[-1], I32),)
    function = _for_type(function, type_name)
    # A trial call finds a wrong number of operands now, while the statement's text is at hand.
    function(*(scope.b.dtypes[value[0]].type(0) for value in values))
    scope.write(target, *(scope.b.pure(function, dtype, *elements) for elements in zip(*values)))


def _operation(on_integers: Function | None, on_floats: Function | None = None) -> Handler:
    def handler(scope: Scope, statement: Statement) -> None:
        is_integer = TYPES[type_names(statement)[-1]].kind in "ib"
        function = on_integers if is_integer else on_floats
        if function is None:
            raise ValueError(statement)
        _allow_only(statement, *(("lo",) if is_integer else ("rn", "approx", "full", "ftz", "sat")))
        function = numerics.flushing(function) if statement.has("ftz") else function
        _apply(scope, statement, _then(function, _clamp_to_unit) if statement.has("sat") else function)

    return handler


def _with_modifier(function: Function, *modifiers: str) -> Handler:
    def handler(scope: Scope, statement: Statement) -> None:
        _allow_only(statement, *modifiers)
        _apply(scope, statement, function)

    return handler


def _shift(direction: Function) -> Handler:
    def shifted(x: Lanes, count: Lanes) -> Lanes:
        return direction(x, np.minimum(unsigned(count), 64).astype(x.dtype))

    return lambda scope, statement: _apply(scope, statement, shifted, last_is_count=True)


def _funnel_shift(scope: Scope, statement: Statement) -> None:
    def shifted(low: Lanes, high: Lanes, count: Lanes) -> Lanes:
        count = np.minimum(count, 32) if statement.has("clamp") else count & 31
        both = unsigned(numerics.pack(low, high))
        return (both << count >> 32 if statement.has("l") else both >> count).astype(np.uint32)

    _apply(scope, statement, shifted)


def _look_up_bits(a: Lanes, b: Lanes, c: Lanes, table: Lanes) -> Lanes:
    """`lop3`: bit `4a + 2b + c` of the table is the result for those input bits."""
    result = a & 0
    for row in range(8):
        matches = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result = result | matches * (table >> row & 1)
    return result


def _extract_bits(x: Lanes, start: Lanes, length: Lanes) -> Lanes:
    width, start = 8 * x.itemsize, np.minimum(start & 0xFF, 8 * x.itemsize)
    spare = width - np.minimum(length & 0xFF, width)
    return numerics.select(spare == width, x & 0, x >> start << spare >> spare)


def _count_bits(function: Function) -> Handler:
    def handler(scope: Scope, statement: Statement) -> None:
        target, source = statement.operands
        value = scope.read(source, TYPES[type_names(statement)[0]])
        scope.write(target, scope.b.pure(lambda x: function(x).astype(I32), I32, value))

    return handler


def _multiply_wide(scope: Scope, statement: Statement) -> None:
    (type_name,) = type_names(statement)
    target, a, b, *addend = statement.operands
    dtype, wide = TYPES[type_name], SIGNED[2 * TYPES[type_name].itemsize]
    extend = numerics.sign_extend if type_name[0] == "s" else numerics.zero_extend
    sources = scope.read(a, dtype), scope.read(b, dtype), scope.read(addend[0] if addend else "0", wide)
    scope.write(target, scope.b.pure(lambda x, y, z: extend(x, wide) * extend(y, wide) + z, wide, *sources))


def _move(scope: Scope, statement: Statement) -> None:
    dtype = TYPES[type_names(statement)[0]]
    target, source = statement.operands
    count = max(len(names(target)), len(names(source)))
    part = dtype if count == 1 or statement.has("v2", "v4") else SIGNED[dtype.itemsize // count]
    is_packed = count > len(names(source))
    scope.write_all(target, scope.read_packed(source, part, count) if is_packed else scope.read_all(source, part))


def _set_predicate(scope: Scope, statement: Statement) -> None:
    (type_name,), relation = type_names(statement), statement.parts[1]
    _allow_only(statement, relation, *_LOGIC)
    if TYPES[type_name].kind == "i":
        relation = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(relation, relation)
        prefix = "" if relation in ("eq", "ne") else "s" if type_name[0] == "s" else "u"
        compare = numerics.INTEGER_COMPARISONS[prefix + relation]
    else:
        name = f"u{relation[:2]}" if relation.endswith("u") else f"o{relation}"
        compare = numerics.FLOAT_COMPARISONS[{"num": "ord", "nan": "uno"}.get(relation, name)]
    targets, a, b, *other = statement.operands
    holds = scope.b.pure(compare, I1, scope.read(a, TYPES[type_name]), scope.read(b, TYPES[type_name]))
    for index, target in enumerate(names(targets)):
        result = scope.b.pure(operator.invert, I1, holds) if index else holds
        if other:
            result = scope.b.pure(_LOGIC[statement.parts[2]], I1, result, scope.read(other[0], I1))
        scope.write(target, result)


def _select(scope: Scope, statement: Statement) -> None:
    dtype = TYPES[type_names(statement)[0]]
    target, a, b, condition = statement.operands
    sources = scope.read(condition, I1), scope.read(a, dtype), scope.read(b, dtype)
    scope.write(target, scope.b.pure(numerics.select, dtype, *sources))


def _round_directed(x: Lanes, dtype: DType, mode: str) -> Lanes:
    """Rounds towards zero (`rz`), down (`rm`) or up (`rp`), by stepping back from the nearest value if it overshot."""
    nearest = numerics.to_float(x, dtype)
    exact, rounded = x.astype(F64), nearest.astype(F64)
    overshot = {"rz": np.abs(rounded) > np.abs(exact), "rm": rounded > exact, "rp": rounded < exact}[mode]
    step = numerics.select(np.abs(rounded) > np.abs(exact), np.int8(-1), np.int8(1)) * overshot
    return (nearest.view(SIGNED[dtype.itemsize]) + step).view(dtype)


def _converter(statement: Statement, target: str, source: str) -> Callable[[Lanes], Lanes]:
    """One element's conversion, with the statement's modifiers."""
    dtype = _CONVERTIBLE[target]

    def convert(x: Lanes) -> Lanes:
        x = unsigned(x) if source[0] == "u" else x
        x = numerics.flush_subnormal(x) if statement.has("ftz") and source == "f32" else x
        for mode, function in _ROUND_TO_INTEGER.items():
            x = function(x) if statement.has(mode) else x
        if target[0] in "su":
            limited = UNSIGNED[dtype.itemsize] if target[0] == "u" else dtype
            return (
                x.astype(dtype) if source[0] in "su" and not statement.has("sat") else numerics.to_integer(x, limited)
            )
        x = np.maximum(x, x.dtype.type(0)) if statement.has("relu") else x
        x = _clamp_to_unit(x) if statement.has("sat") else x
        if statement.has("satfinite"):
            return numerics.saturate(x, dtype)
        mode = next((mode for mode in ("rz", "rm", "rp") if statement.has(mode)), "")
        return _round_directed(x, dtype, mode) if mode else numerics.to_float(x, dtype)

    return convert


def _convert(scope: Scope, statement: Statement) -> None:
    b, (target, *sources) = scope.b, statement.operands
    target_type, source_type = (part for part in statement.parts if part in (*_CONVERTIBLE, "tf32"))
    if target_type == "tf32":
        _allow_only(statement, "rna", "tf32")
        scope.write(target, b.pure(numerics.round_to_tf32, I32, scope.read(sources[0], F32)))
        return
    _allow_only(statement, "rn", "rz", "rm", "rp", "ftz", "sat", "satfinite", "relu", *_ROUND_TO_INTEGER, *_FP8_PAIRS)
    source_dtype = _CONVERTIBLE[source_type]
    # Of two sources, the first goes in the upper half.
    count = 2 if source_type.endswith("x2") else 1
    elements = [slot for source in reversed(sources) for slot in scope.read_packed(source, source_dtype, count)]
    if source_type in _FP8_PAIRS:
        elements = [b.pure(partial(numerics.to_float, dtype=F16), F16, slot) for slot in elements]
    dtype, convert = _CONVERTIBLE[target_type], _converter(statement, target_type, source_type)
    results = [b.pure(convert, dtype, slot) for slot in elements]
    if len(results) == 1:
        scope.write_extended(target, results[0], target_type)
    else:
        scope.write(target, *results)


INSTRUCTIONS: dict[str, Handler] = {
    **{name: _operation(None, function) for name, function in numerics.APPROXIMATIONS.items()},
    **{name: _operation(function) for name, function in _LOGIC.items()},
    "mov": _move,
    "setp": _set_predicate,
    "selp": _select,
    "cvt": _convert,
    "add": _operation(operator.add, operator.add),
    "sub": _operation(operator.sub, operator.sub),
    "mul": _operation(operator.mul, operator.mul),
    "mul.hi": _with_modifier(numerics.multiply_high, "hi"),
    "mul.wide": _multiply_wide,
    "mad": _operation(lambda a, b, c: a * b + c, numerics.fused_multiply_add),
    "mad.hi": _with_modifier(lambda a, b, c: numerics.multiply_high(a, b) + c, "hi"),
    "mad.wide": _multiply_wide,
    "fma": _operation(None, numerics.fused_multiply_add),
    "div": _operation(numerics.divide_signed, operator.truediv),
    "rem": _operation(np.fmod),
    "neg": _operation(operator.neg, operator.neg),
    "abs": _operation(np.abs, np.abs),
    "min": _operation(np.minimum, numerics.min_number),
    "max": _operation(np.maximum, numerics.max_number),
    "min.NaN": _with_modifier(numerics.min_or_nan, "NaN"),
    "max.NaN": _with_modifier(numerics.max_or_nan, "NaN"),
    "copysign": _operation(None, lambda sign, magnitude: np.copysign(magnitude, sign)),
    "not": _operation(operator.invert),
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "shf": _funnel_shift,
    "lop3": _operation(_look_up_bits),
    "prmt": _operation(lambda *operands: numerics.permute_bytes(*(x.view(I32) for x in operands))),
    "bfe": _operation(_extract_bits),
    "popc": _count_bits(numerics.count_ones),
    "clz": _count_bits(numerics.leading_zeros),
}
