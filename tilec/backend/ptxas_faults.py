"""Rewrites the PTX that ptxas 13.0 assembles wrongly into PTX that means the same."""

import re

_REGISTER_BITS = {"%rs": 16, "%r": 32, "%rd": 64}
_REGISTER = re.compile(r"(%r[sd]?)\d+")
_STORE = re.compile(r"((?:@!?%p\d+ )?\bst\.[\w.:]*\.[bsu](8|16|32)\s+\[[^\]\n]*\],\s*)(%\w+|\{[^}\n]*\})([^;\n]*;)")
_SHORT_NEGATION = re.compile(r"\t(neg|abs)\.s16 \t(%rs\d+), (%rs\d+);")


def avoid_ptxas_faults(ptx: str) -> str:
    lines = _SHORT_NEGATION.sub(_multiply_to_negate, ptx).split("\n")
    return "\n".join(_STORE.sub(_narrow_before_storing, line) if "st." in line else line for line in lines)


def _multiply_to_negate(found: re.Match[str]) -> str:
    """ptxas negates -32768 to +32768, and keeps that when it widens the result."""
    name, result, source = found.groups()
    if name == "neg":
        return f"\tmul.lo.s16 {result}, {source}, -1;"
    return f"\t{{ .reg .b16 minus; mul.lo.s16 minus, {source}, -1; max.s16 {result}, {source}, minus; }}"


def _narrow_before_storing(found: re.Match[str]) -> str:
    """To store the low bits of a register that holds a float, ptxas converts the float to an integer."""
    head, stored_bits, source, tail = found.groups()
    casts: list[str] = []

    def low_bits(register: re.Match[str]) -> str:
        bits, name = _REGISTER_BITS[register[1]], f"low{len(casts)}"
        if bits <= int(stored_bits):
            return register[0]
        casts.append(f".reg .b{max(int(stored_bits), 16)} {name}; cvt.u{stored_bits}.u{bits} {name}, {register[0]};")
        return name

    store = head + _REGISTER.sub(low_bits, source) + tail
    return f"{{ {' '.join(casts)} {store} }}" if casts else store
