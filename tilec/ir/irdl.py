"""Registers the declared ops with MLIR, through IRDL."""

from mlir import ir
from mlir.dialects import irdl

from tilec.ir.declare import DECLARATIONS, MAX_MIXED, Op, ValueField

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
    "!tile.ring_handle": "irdl.base @tile::@ring_handle",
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


def _operation(declaration: type[Op]) -> str:
    lines: list[str] = []

    def constraint(text: str) -> str:
        lines.append(f"%c{len(lines)} = {text}")
        return f"%c{len(lines) - 1}"

    def values(fields: list[ValueField]) -> str:
        entries = []
        for field in fields:
            labels = [f"{field.name}_{i}: optional" for i in range(MAX_MIXED)] if field.is_list else [f"{field.name}:"]
            entries += [f"{label} {constraint(_VALUE_CONSTRAINTS[field.kind])}" for label in labels]
        return ", ".join(entries)

    # IRDL has no optional attributes; the verifier checks those.
    fields = declaration.attribute_fields.values()
    bases = {field.name: _ATTRIBUTE_BASES[field.kind] for field in fields if field.default is None}
    required = [f'"{name}" = ' + constraint(f'irdl.base "#builtin.{base}"') for name, base in bases.items()]
    clauses = [
        f"irdl.operands({values(declaration.operand_fields)})",
        f"irdl.results({values(declaration.result_fields)})",
    ]
    if required:
        clauses.append(f"irdl.attributes {{{', '.join(required)}}}")
    body = "".join(f"\n    {line}" for line in lines + clauses)
    return f"\n  irdl.operation @{declaration.name.removeprefix('tile.')} {{{body}\n  }}"


def dialect_source() -> str:
    return f"irdl.dialect @tile {{{_TYPES_AND_ATTRIBUTES}{''.join(map(_operation, DECLARATIONS.values()))}\n}}"


def load_tile_dialect() -> None:
    """Into the current context, which must not have it yet."""
    irdl.load_dialects(ir.Module.parse(dialect_source()))
