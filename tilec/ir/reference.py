"""Renders docs/dialect.md from the declarations: `python -m tilec.ir.reference`."""

import inspect
import sys
from collections.abc import Iterable
from pathlib import Path

from mlir import ir

from tilec.ir import gpu_ops, ops, semantics
from tilec.ir.declare import DECLARATIONS, MAX_MIXED, AttributeField, Op, ValueField
from tilec.ir.module import FORMAT_VERSION
from tilec.ir.parse import MAX_AFFINE, MAX_CHARACTERS, MAX_NESTING, MAX_RESULT_NUMBER, MAX_WORD
from tilec.ir.types import FLOAT_BITS, INTEGER_BITS, MAX_TILE_ELEMENTS
from tilec.ir.verify import UPSTREAM_OPS

PAGE = Path(__file__).parents[2] / "docs" / "dialect.md"
EXAMPLE = """\
func.func @count(%out: !tile.ptr<i32>) attributes {tile.kernel} {
  %true = arith.constant true
  %i = tile.arange : tensor<8xi32>
  %base = tile.splat %out : !tile.ptr<i32> -> tensor<8x!tile.ptr<i32>>
  %at = tile.addptr %base, %i : tensor<8x!tile.ptr<i32>>, tensor<8xi32> -> tensor<8x!tile.ptr<i32>>
  %mask = tile.splat %true : i1 -> tensor<8xi1>
  tile.store %at, %mask, %i : tensor<8x!tile.ptr<i32>>, tensor<8xi1>, tensor<8xi32>
  return
}"""
_KINDS = {int: "integer", bool: "boolean", str: "string", tuple: "array of i64", ir.FlatSymbolRefAttr: "symbol"}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _spelled(value: object) -> str:
    return f'`"{value}"`' if isinstance(value, str) else "empty" if value == () else f"`{str(value).lower()}`"


def _attribute_row(name: str, declared: AttributeField) -> str:
    values = ", ".join(map(_spelled, declared.choices)) or _KINDS[declared.kind]
    return f"| `{name}` | {values} | {'required' if declared.default is None else _spelled(declared.default)} |"


def _fields(fields: list[ValueField]) -> str:
    return ", ".join(f"{'*' * field.is_list}{field.name}: {field.kind}" for field in fields)


def _op_section(declared: type[Op]) -> str:
    results = f" -> ({_fields(declared.result_fields)})" if declared.result_fields else ""
    traits = sorted(trait.name.lower().replace("_", " ") for trait in declared.traits)
    facts = ", ".join([declared.effect.value, *traits])
    parts = [f"### `{declared.name}`", f"`{declared.__name__}({_fields(declared.operand_fields)}){results}`, {facts}"]
    parts.append(inspect.cleandoc(declared.__doc__ or ""))
    if declared.attribute_fields:
        rows = [_attribute_row(*entry) for entry in declared.attribute_fields.items()]
        parts.append("\n".join(["| Attribute | Values | Default |", "|---|---|---|", *rows]))
    return "\n\n".join(parts)


def _upstream_rows() -> str:
    names = [name.split(".") for name in sorted(UPSTREAM_OPS)]
    dialects = dict.fromkeys(dialect for dialect, _ in names)
    return "\n".join(f"| `{dialect}` | {_listed(op for of, op in names if of == dialect)} |" for dialect in dialects)


def _introduction() -> str:
    meanings = (inspect.getdoc(semantics) or "").partition("\n\n")[2]
    return f"""\
# The `tile` dialect

`python -m tilec.ir.reference` writes this page from the ops' declarations. Edit those, not this.

A module holds one `func.func` marked `tile.kernel`, and the combiners of its reductions and scans.
This kernel stores 0 to 7:

```mlir
{EXAMPLE}
```

## Syntax

`tilec-opt`, `tilec explain` and the dumps print MLIR with some short forms.

- A tile op is `%y = tile.op %a, %b {{n = 1}} : A, B -> Y`, less the parts that it lacks. The generic form is
  `%y = "tile.op"(%a, %b) {{n = 1}} : (A, B) -> Y`. There, a list of mixed types needs `operandSegmentSizes` or
  `resultSegmentSizes`: a 1 for each value, and a 0 for each unused place.
- A parameter `%out` of the kernel has `tile.name = "out"`, unless it is given another. Names need not be ASCII.
- A module's attributes come last if they are long: `module {{ ... }} attributes {{ ... }}`. There, strings side by side
  are one string.

`tilec-opt` and `tilec.from_ir` read both the short and the generic forms. MLIR's own parser takes only the generic
ones, and so a compiled kernel's `asm["tile"]` and `asm["nvvm"]` use those.

A value is named after the first variable that holds it, and a caller's variable comes before its helper's. A name
that is in use gets a suffix, as in `%total_1`. Names are kept in locations, so an op that a pass builds at another's
location takes over its name. Layouts get aliases, such as `#registers0`.

## Types

| Kind | Spelling |
|---|---|
| scalar | {_listed([*INTEGER_BITS, *FLOAT_BITS])}, or `!tile.ptr<scalar>` |
| tile | `tensor<4x8xscalar>`; from `assign-layouts` on, with the encoding `#tile.registers<"layout">` |
| buffer | a `memref` of rank 2 in the memory space `#tile.shared<contiguous axis, swizzle bytes>` |
| ring | `!tile.ring_handle` |

## What the verifier asks

`tilec.ir.verify.verify(module)` raises a `CompilationError` at the first op that breaks one of these rules.

- Each op is on this page, and has its declared operands, results, attributes and shapes. An attribute with a dot in
  its name may stand on any op.
- `tile.version` is at most {FORMAT_VERSION}, and `tile.options` holds valid options.
- The kernel takes scalars and returns nothing. A parameter may have a `tile.name`, and a `tile.divisibility`, which
  is a power of two.
- Shapes are static and positive, with at most {MAX_TILE_ELEMENTS:,} elements. Layouts are well formed.
- A constant tile holds one value everywhere. A constant `scf.for` step is positive.
- A combiner is a pure function of scalars. It may branch, but not loop.

A lowered module, one with an `llvm.func`, gets MLIR's own verifier only.

`parse_module(text, filename)` reads up to {MAX_CHARACTERS:,} characters, with brackets nested up to {MAX_NESTING} deep.
Both limits count aliases as written out. A name, a number or a shape has up to {MAX_WORD:,} characters, and an affine
map up to {MAX_AFFINE:,}. The result number in a use such as `%pair#1` is below {MAX_RESULT_NUMBER:,}.

## Upstream ops

| Dialect | Ops |
|---|---|
{_upstream_rows()}

`tilec/ir/semantics.py` defines the elementwise ones, for constant folding and the interpreter alike.

{meanings}

## Reading an entry

An entry gives `(operands) -> (results)` and the op's effect. `any` is a scalar or a tile. `*name` is a list of up to
{MAX_MIXED} values of mixed types."""


def render() -> str:
    sections = [_introduction()]
    for title, module in (("Ops of the language", ops), ("Ops of the GPU", gpu_ops)):
        sections += [f"## {title}", inspect.getdoc(module) or ""]
        sections += [_op_section(op) for op in DECLARATIONS.values() if op.__module__ == module.__name__]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    page = Path(sys.argv[1]) if sys.argv[1:] else PAGE
    page.write_text(render(), encoding="utf-8")
    print(f"wrote {page}")
