"""Element types, with their names in the language, in NumPy and in MLIR."""

from __future__ import annotations

import enum
import functools
import importlib
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    import numpy as np


class _Format(NamedTuple):
    bits: int
    mlir: str
    numpy: str
    mantissa: int = 0
    bias: int = 0


_FORMATS = {
    "void": _Format(0, "", ""),
    "int1": _Format(1, "i1", "bool"),
    **{f"{u}int{bits}": _Format(bits, f"i{bits}", f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    "fp8e4nv": _Format(8, "f8E4M3FN", "float8_e4m3fn", 3, 7),
    "fp8e5": _Format(8, "f8E5M2", "float8_e5m2", 2, 15),
    "fp16": _Format(16, "f16", "float16", 10, 15),
    "bf16": _Format(16, "bf16", "bfloat16", 7, 127),
    "fp32": _Format(32, "f32", "float32", 23, 127),
    "fp64": _Format(64, "f64", "float64", 52, 1023),
    # Formats of other hardware. Portable kernels compare against them, but no value can have them.
    "fp8e4b8": _Format(8, "", "", 3, 8),
    "fp8e4b15": _Format(8, "", "", 3, 15),
    "fp8e5b16": _Format(8, "", "", 2, 16),
}


class DType:
    """The type of a scalar, or of a tile's elements. `int1` is the boolean, and counts as unsigned."""

    SINT_TYPES: ClassVar = [name for name in _FORMATS if name.startswith("int") and name != "int1"]
    UINT_TYPES: ClassVar = ["int1", *(name for name in _FORMATS if name.startswith("uint"))]
    FP_TYPES: ClassVar = [name for name, described in _FORMATS.items() if described.mantissa]
    STANDARD_FP_TYPES: ClassVar = [name for name in FP_TYPES if not name.startswith("fp8")]
    OTHER_TYPES: ClassVar = ["void"]

    KIND = enum.Enum("KIND", ["BOOLEAN", "INTEGRAL", "FLOATING"], start=0)
    SIGNEDNESS = enum.Enum("SIGNEDNESS", ["SIGNED", "UNSIGNED"], start=0)

    def __init__(self, name: str) -> None:
        if name not in _FORMATS:
            raise ValueError(f"there is no type {name!r}")
        self.name = name
        self.primitive_bitwidth, self.mlir, self._numpy_name, self.fp_mantissa_width, self.exponent_bias = _FORMATS[
            name
        ]

    def __eq__(self, other: object) -> bool:
        return self.name == other.name if isinstance(other, DType) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        """As Triton's, since code generators paste it into a kernel's text."""
        return f"triton.language.{self.codegen_name()}"

    def codegen_name(self) -> str:
        return self.name.replace("fp", "float").replace("bf", "bfloat") if self.is_floating() else self.name

    @property
    def signature_name(self) -> str:
        """As in Triton's signatures: `i32`, `u8`, `*fp16`."""
        if self.is_ptr():
            return f"*{self.element_ty.signature_name}"
        return f"{'i' if self.is_int_signed() else 'u'}{self.primitive_bitwidth}" if self.is_int() else self.name

    @staticmethod
    def is_dtype(type_str: str) -> bool:
        return type_str in _FORMATS

    def kind(self) -> Any:
        return self.KIND(2 if self.is_floating() else 0 if self.is_bool() else 1)

    @property
    def int_signedness(self) -> Any:
        return self.SIGNEDNESS(int(self.is_int_unsigned()))

    def with_element_ty(self, element_ty: DType) -> DType:
        return element_ty

    def is_const(self) -> bool:
        return bool(getattr(self, "const", False))

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        import numpy as np

        # Importing ml_dtypes can take longer than all else before a first launch.
        home = np if hasattr(np, self._numpy_name) else importlib.import_module("ml_dtypes")
        dtype: np.dtype[Any] = np.dtype(getattr(home, self._numpy_name, self._numpy_name))
        return dtype

    @property
    def itemsize(self) -> int:
        """Bytes in memory."""
        return (self.primitive_bitwidth + 7) // 8

    @property
    def int_bitwidth(self) -> int:
        return self.primitive_bitwidth

    @property
    def scalar(self) -> DType:
        return self

    def get_int_min_value(self) -> int:
        return -(1 << (self.primitive_bitwidth - 1)) if self.is_int_signed() else 0

    def get_int_max_value(self) -> int:
        return (1 << (self.primitive_bitwidth - self.is_int_signed())) - 1

    def is_floating(self) -> bool:
        return self.fp_mantissa_width > 0

    def is_standard_floating(self) -> bool:
        return self.is_floating() and not self.is_fp8()

    def is_int(self) -> bool:
        return self.name.startswith(("int", "uint"))

    def is_int_signed(self) -> bool:
        return self.name.startswith("int") and self.name != "int1"

    def is_int_unsigned(self) -> bool:
        return self.name.startswith("uint") or self.name == "int1"

    def is_bool(self) -> bool:
        return self.name == "int1"

    def is_fp8(self) -> bool:
        return self.name.startswith("fp8")

    def is_ptr(self) -> bool:
        return False

    def is_block(self) -> bool:
        return False

    def is_fp16(self) -> bool:
        return self.name == "fp16"

    def is_bf16(self) -> bool:
        return self.name == "bf16"

    def is_fp32(self) -> bool:
        return self.name == "fp32"

    def is_fp64(self) -> bool:
        return self.name == "fp64"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _is_named(name: str) -> Any:
    return lambda self: self.name == name


for _name in _FORMATS:  # The rarer tests: is_int8(), is_uint32(), is_fp8e5() and so on.
    if not hasattr(DType, f"is_{_name}"):
        setattr(DType, f"is_{_name}", _is_named(_name))


class PointerType(DType):
    """The type of a pointer into global memory. A pointer to `int1` addresses bytes."""

    def __init__(self, element_ty: DType, address_space: int = 1, const: bool = False) -> None:
        if not isinstance(element_ty, DType):
            raise TypeError(f"a pointer points to a type such as tl.float32, not to {element_ty!r}")
        self.element_ty = element_ty
        self.address_space = address_space
        self.const = const
        self.name = f"pointer<{element_ty}>"
        self.mlir = element_ty.mlir and f"!tile.ptr<{'i8' if element_ty.is_bool() else element_ty.mlir}>"
        self.primitive_bitwidth, self._numpy_name, self.fp_mantissa_width, self.exponent_bias = 64, "int64", 0, 0

    def __repr__(self) -> str:
        return self.name

    def is_ptr(self) -> bool:
        return True


void = DType("void")
int1 = DType("int1")
int8 = DType("int8")
int16 = DType("int16")
int32 = DType("int32")
int64 = DType("int64")
uint8 = DType("uint8")
uint16 = DType("uint16")
uint32 = DType("uint32")
uint64 = DType("uint64")
float8e4nv = DType("fp8e4nv")
float8e5 = DType("fp8e5")
float8e4b8 = DType("fp8e4b8")
float8e4b15 = DType("fp8e4b15")
float8e5b16 = DType("fp8e5b16")
float16 = DType("fp16")
bfloat16 = DType("bf16")
float32 = DType("fp32")
float64 = DType("fp64")

ALL = tuple(DType(name) for name, described in _FORMATS.items() if described.mlir)
"""Every type that a value can have."""

_BY_NUMPY_NAME = {_FORMATS[dtype.name].numpy: dtype for dtype in ALL}
_BY_NAME = {
    **_BY_NUMPY_NAME,
    **{dtype.name: dtype for dtype in ALL},
    **{dtype.name.replace("fp", "float"): dtype for dtype in ALL},
    **{dtype.mlir: dtype for dtype in ALL if not dtype.name.startswith("uint")},
    **{f"u{dtype.primitive_bitwidth}": dtype for dtype in ALL if dtype.is_int_unsigned()},
}


def integer(bits: int, signed: bool = True) -> DType:
    return _BY_NAME[f"{'i' if signed else 'u'}{bits}"]


def from_name(name: str) -> DType:
    """Reads Triton's, NumPy's or MLIR's name for a type; `*fp32` is a pointer. Raises ValueError for any other."""
    if name.startswith("*"):
        return PointerType(from_name(name[1:]))
    if name not in _BY_NAME:
        raise ValueError(f"there is no type {name!r}; the types are {', '.join(dtype.name for dtype in ALL)}")
    return _BY_NAME[name]


@functools.cache
def from_numpy(dtype: Any) -> DType:
    """Raises ValueError for a type that kernels cannot hold."""
    import numpy as np

    described = np.dtype(dtype)
    if described.name not in _BY_NUMPY_NAME or not described.isnative:
        raise ValueError(f"kernels cannot hold elements of type {described}")
    return _BY_NUMPY_NAME[described.name]
