"""The element types, and the largest integers that each holds exactly."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
    name: str
    numpy: str
    kind: str
    """float, fp8, signed, unsigned or bool."""
    limit: int

    def __str__(self):
        return f"tl.{self.name}"

    @property
    def is_integer(self):
        return self.kind in ("signed", "unsigned")

    @property
    def has_arithmetic(self):
        return self.is_integer or self.kind == "float"

    @property
    def epsilon(self):
        """The spacing of floats at 1."""
        return 2 / self.limit

    def wrapped(self, bound, may_be_negative=False):
        """A bound on an integer's magnitude after it wraps to this type."""
        overflows = bound > self.limit or (may_be_negative and self.kind == "unsigned")
        return self.limit + 1 if self.is_integer and overflows else bound


F32 = Dtype("float32", "float32", "float", 2**24)
F16 = Dtype("float16", "float16", "float", 2**11)
BF16 = Dtype("bfloat16", "bfloat16", "float", 2**8)
F64 = Dtype("float64", "float64", "float", 2**24)  # Less than it could hold, so that every float fits an int32.
E4M3 = Dtype("float8e4nv", "float8_e4m3fn", "fp8", 16)
E5M2 = Dtype("float8e5", "float8_e5m2", "fp8", 8)
I8, I16, I32, I64 = (Dtype(f"int{bits}", f"int{bits}", "signed", 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Dtype(f"uint{bits}", f"uint{bits}", "unsigned", 2**bits - 1) for bits in (8, 16, 32, 64))
BOOL = Dtype("int1", "bool", "bool", 1)

# How often each is picked.
ARITHMETIC = {F32: 16, I32: 12, F16: 8, BF16: 8, I64: 4, I8: 3, I16: 2, F64: 2, U8: 2, U32: 2, U16: 1, U64: 1}
EVERY_DTYPE = {**ARITHMETIC, BOOL: 3, E4M3: 1, E5M2: 1}
DOT_OPERANDS = {F16: 10, BF16: 10, F32: 4, I8: 2, E4M3: 2, E5M2: 1}
