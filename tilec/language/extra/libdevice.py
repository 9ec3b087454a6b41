"""NVIDIA's libdevice, elementwise: `tanh(x)` calls `__nv_tanhf` or `__nv_tanh`, by the type of `x`.

Narrow floats are computed in fp32 and keep their type. Numbers adapt to the overload that the tiles select.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language.casts import convert
from tilec.language.emitter import emit, emitter, to_tensor
from tilec.language.promotion import common_type, kind
from tilec.language.shapes import stretch_all
from tilec.language.values import Operand, tensor

_TYPES = dict(zip("fdiulL", map(dtypes.from_name, ("fp32", "fp64", "i32", "u32", "i64", "u64")), strict=True))
_ROUNDINGS = ("rn", "rz", "rd", "ru")
_PREDICATES = ("isnan", "isinf", "finitef", "isfinited")

# Each has the symbols `<name>f` and `<name>`; x stands for the float type.
_C_MATH = {
    "x>x": """acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf erfc erfcinv
        erfcx erfinv exp exp10 exp2 expm1 floor j0 j1 lgamma log log10 log1p log2 logb nearbyint normcdf normcdfinv
        rcbrt rint round rsqrt sin sinh sinpi sqrt tan tanh tgamma trunc y0 y1""",
    "xx>x": "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder rhypot",
    "xxx>x": "fma norm3d rnorm3d",
    "xxxx>x": "norm4d rnorm4d",
    "xi>x": "ldexp scalbn",
    "ix>x": "jn yn",
    "x>i": "ilogb",
    "x>l": "llrint llround",
}
# `name:symbol`, or the name alone where they are the same.
_OTHERS = {
    "f>f": """abs:fabsf saturatef rsqrt_rn:frsqrt_rn fast_cosf fast_exp10f fast_expf fast_log10f fast_log2f fast_logf
        fast_sinf fast_tanf""",
    "d>d": "abs:fabs rcp64h",
    "ff>f": "fast_dividef:fast_fdividef fast_powf",
    "fi>f": "pow:powif",
    "di>d": "pow:powi",
    "f>i": "isnan:isnanf isinf:isinff signbit:signbitf finitef float_as_int float_as_uint",
    "d>i": "isnan:isnand isinf:isinfd signbit:signbitd isfinited double2hiint double2loint",
    "i>i": "abs brev clz ffs popc",
    "l>l": "abs:llabs brev:brevll",
    "l>i": "clz:clzll ffs:ffsll popc:popcll",
    "ii>i": "hadd mul24 mulhi rhadd",
    "uu>u": "hadd:uhadd mul24:umul24 mulhi:umulhi rhadd:urhadd",
    "ll>l": "mulhi:mul64hi",
    "LL>L": "mulhi:umul64hi",
    "iii>i": "byte_perm",
    "iiu>i": "sad",
    "uuu>u": "sad:usad",
    "i>f": "int_as_float",
    "u>f": "uint_as_float",
    "i>d": "int2double_rn",
    "u>d": "uint2double_rn",
    "ii>d": "hiloint2double",
    "l>d": "longlong_as_double",
    "d>l": "double_as_longlong",
}
# Each has one symbol for each rounding. As in Triton, a conversion to an unsigned integer has a signed type.
_CONVERSIONS = {
    "d>f": "double2float",
    "d>i": "double2int double2uint",
    "d>l": "double2ll double2ull",
    "f>i": "float2int float2uint",
    "f>l": "float2ll float2ull",
    "i>f": "int2float",
    "u>f": "uint2float",
    "l>f": "ll2float",
    "L>f": "ull2float",
    "l>d": "ll2double",
    "L>d": "ull2double",
}


class Overload(NamedTuple):
    symbol: str
    parameters: tuple[DType, ...]
    result: DType


def _entries() -> Iterator[tuple[str, str, str]]:
    """Name, symbol and signature."""
    for letter, suffix in (("f", "f"), ("d", "")):
        for signature, names in _C_MATH.items():
            yield from ((name, name + suffix, signature.replace("x", letter)) for name in names.split())
        for mode in _ROUNDINGS:
            yield f"fma_{mode}", f"fma{suffix}_{mode}", f"{letter * 3}>{letter}"
            for name, arity in (("add", 2), ("sub", 2), ("mul", 2), ("div", 2), ("rcp", 1), ("sqrt", 1)):
                yield f"{name}_{mode}", f"{letter}{name}_{mode}", f"{letter * arity}>{letter}"
    for signature, names in _OTHERS.items():
        yield from ((entry.split(":")[0], entry.split(":")[-1], signature) for entry in names.split())
    for signature, names in _CONVERSIONS.items():
        yield from ((f"{name}_{mode}", f"{name}_{mode}", signature) for name in names.split() for mode in _ROUNDINGS)


def _distance(operand: Operand, parameter: DType) -> int:
    """How far an operand is from a parameter's type: 0 for the same, 100 or more where its value could be lost."""
    dtype = to_tensor(operand).dtype
    if dtype == parameter:
        return 0
    if dtype.is_ptr() or kind(dtype) > kind(parameter):
        return 100
    if not isinstance(operand, tensor):
        return 100 if parameter.is_int() and dtype.itemsize > parameter.itemsize else 1
    is_same_bits = dtype.mlir == parameter.mlir
    return (
        parameter.itemsize + 8 * (kind(dtype) != kind(parameter))
        if is_same_bits or common_type(dtype, parameter) == parameter
        else 100
    )


def _function(name: str, overloads: list[Overload]) -> Callable[..., tensor]:
    def call(*args: Operand) -> tensor:
        given = [to_tensor(arg).dtype for arg in args]
        fitting = [each for each in overloads if len(each.parameters) == len(args)]
        distances = {each: sum(map(_distance, args, each.parameters)) for each in fitting}
        if min(distances.values(), default=100) >= 100:
            accepted = " or ".join(str(list(each.parameters)) for each in overloads)
            raise CompilationError(f"libdevice.{name} takes {accepted}, not {given}")
        chosen = min(distances, key=distances.__getitem__)
        operands = [
            convert(arg, dtype) if isinstance(arg, tensor) else emitter().constant(arg, dtype)
            for arg, dtype in zip(args, chosen.parameters, strict=True)
        ]
        result = emit("tile.extern", stretch_all(*operands), chosen.result, symbol=chosen.symbol)
        floats = {arg.dtype for arg in args if isinstance(arg, tensor) and arg.dtype.is_floating()}
        if len(floats) == 1 and result.dtype.is_fp32() and dtypes.float64 not in floats:
            return convert(result, *floats)
        return convert(result, dtypes.int1) if name in _PREDICATES else result

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"libdevice's {' or '.join(f'`{each.symbol}`' for each in overloads)}, on each element."
    return call


OVERLOADS: dict[str, list[Overload]] = {}
for _name, _symbol, _signature in _entries():
    _types = [_TYPES[letter] for letter in _signature.replace(">", "")]
    OVERLOADS.setdefault(_name, []).append(Overload(f"__nv_{_symbol}", tuple(_types[:-1]), _types[-1]))

FUNCTIONS = {name: _function(name, overloads) for name, overloads in OVERLOADS.items()}
globals().update(FUNCTIONS)
__all__ = sorted(FUNCTIONS)
