"""Calls of libdevice by its own symbols."""

from typing import Any

from tilec.errors import CompilationError
from tilec.language.casts import convert
from tilec.language.emitter import emit, to_tensor
from tilec.language.extra.libdevice import OVERLOADS, Overload
from tilec.language.shapes import stretch_all
from tilec.language.values import describe, element_type, sequence, tensor

_BY_SYMBOL = {overload.symbol: overload for overloads in OVERLOADS.values() for overload in overloads}


def extern_elementwise(lib_name: str, lib_path: str, args: Any, arg_type_symbol_dict: Any, is_pure: bool) -> tensor:
    """Calls one of the symbols behind `tl.extra.libdevice` on each element. No other library can be linked.

    `arg_type_symbol_dict` maps a tuple of the arguments' types to a symbol, such as "__nv_tanhf", and a result type.
    """
    if not isinstance(arg_type_symbol_dict, dict):
        raise CompilationError(f"arg_type_symbol_dict must be a dictionary, not {describe(arg_type_symbol_dict)}")
    operands = [to_tensor(arg) for arg in sequence(args)]
    types = tuple(operand.dtype for operand in operands)
    if types not in arg_type_symbol_dict:
        raise CompilationError(f"arg_type_symbol_dict has no entry for {types}, only for {list(arg_type_symbol_dict)}")
    symbol, result = arg_type_symbol_dict[types]
    if symbol not in _BY_SYMBOL:
        raise CompilationError(f"{symbol!r} is not among the symbols of tl.extra.libdevice, the only library here")
    known, asked = _BY_SYMBOL[symbol], Overload(symbol, types, element_type(result))
    if _machine_types(asked) != _machine_types(known):
        raise CompilationError(f"{symbol} takes {known.parameters} and gives {known.result}, not {types} and {result}")
    return convert(emit("tile.extern", stretch_all(*operands), known.result, symbol=symbol), asked.result)


def _machine_types(overload: Overload) -> list[str]:
    """These do not tell signed from unsigned."""
    return [dtype.mlir for dtype in (*overload.parameters, overload.result)]
