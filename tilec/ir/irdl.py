"""Registers the declared ops with MLIR, through IRDL."""

from mlir import ir
from mlir.dialects import irdl

from tilec.ir import gpu_ops, ops  # noqa: F401 - importing them declares their ops
from tilec.ir.declare import DECLARATIONS, MAX_MIXED, Declaration

_TYPES_AND_ATTRIBUTES = """
  irdl.type @ptr {
    %pointee = irdl.any
    irdl.parameters(pointee: %pointee)
  }
  irdl.type @ring_handle {
    irdl.parameters()
  }
  irdl.attribute @registers {
    %layout = irdl.base "#builtin.string"
    irdl.parameters(layout: %layout)
  }
  irdl.attribute @shared {
    %axis = irdl.base "#builtin.integer"
    %bytes = irdl.base "#builtin.integer"
    irdl.parameters(contiguous_axis: %axis, swizzle_bytes: %bytes)
  }"""

_VALUE_CONSTRAINTS = {
    "any": "irdl.any",
    "tile": 'irdl.base "!builtin.tensor"',
    "buffer": 'irdl.base "!builtin.memref"',
    "ring": "irdl.base @tile::@ring_handle",
    "i1": "irdl.is i1",
    "i32": "irdl.is i32",
}
_ATTRIBUTE_BASES = {
    int: "integer",
    bool: "integer",
    str: "string",
    tuple: "dense_array",
    ir.FlatSymbolRefAttr: "symbol_ref",
}


def _operation(declaration: Declaration) -> str:
    lines: list[str] = []

    def constraint(text: str) -> str:
        lines.append(f"%c{len(lines)} = {text}")
        return f"%c{len(lines) - 1}"

    def values(group: tuple[str, ...]) -> str:
        entries = []
        for name, kind in (entry.split(": ") for entry in group):
            names = [f"{name[1:]}_{i}: optional" for i in range(MAX_MIXED)] if name[0] == "*" else [f"{name}:"]
            entries += [f"{label} {constraint(_VALUE_CONSTRAINTS[kind])}" for label in names]
        return ", ".join(entries)

    # IRDL has no optional attributes; the verifier checks those.
    bases = {name: _ATTRIBUTE_BASES[spec.kind] for name, spec in declaration.attributes.items() if spec.default is None}
    required = [f'"{name}" = ' + constraint(f'irdl.base "#builtin.{base}"') for name, base in bases.items()]
    clauses = [f"irdl.operands({values(declaration.operands)})", f"irdl.results({values(declaration.results)})"]
    if required:
        clauses.append(f"irdl.attributes {{{', '.join(required)}}}")
    body = "".join(f"\n    {line}" for line in lines + clauses)
    return f"\n  irdl.operation @{declaration.name.removeprefix('tile.')} {{{body}\n  }}"


def dialect_source() -> str:
    return f"irdl.dialect @tile {{{_TYPES_AND_ATTRIBUTES}{''.join(map(_operation, DECLARATIONS.values()))}\n}}"


def load_tile_dialect() -> None:
    """Into the current context, which must not have it yet."""
    irdl.load_dialects(ir.Module.parse(dialect_source()))
