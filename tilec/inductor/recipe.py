"""One GEMM and its epilogue as plain data.

A compiled graph holds its recipes as text, so Inductor can cache the graph and run it in another process.
"""

import json
from typing import Any, Literal, NamedTuple

from tilec.errors import Error
from tilec.tuning.cost import Tiling

VERSION = 1
_FEWEST_MMA_ROWS = 16

Grouping = Literal["rows", "columns", "depth"]
Axes = tuple[int | None, ...]
"""The axes of an input that one axis of the product runs over, outermost first. None is a run that is broadcast."""


class Step(NamedTuple):
    """One value of the epilogue."""

    operation: str
    """One of `pointwise.OPERATIONS`, or else "product", "input" or "constant"."""
    operands: tuple[int, ...] = ()
    """Earlier steps. For an input, its place in `Recipe.inputs`."""
    dtype: str = "float32"
    """PyTorch's name for the type that the value is rounded to."""
    constant: str = ""
    """As text, which tells -0.0 from 0.0 and finds a NaN equal to itself."""


class Input(NamedTuple):
    tensor: int
    batch: Axes
    rows: Axes
    columns: Axes


class Product(NamedTuple):
    """Its operands, as places in the operator's list of tensors."""

    a: int
    b: int
    offsets: int | None = None
    grouping: Grouping | None = None
    """The axis that `offsets` cuts into groups."""
    a_scales: int | None = None
    b_scales: int | None = None
    a_block: int = 0
    b_block: int = 0
    """How many rows of A, and columns of B, share the scale of 128 of K. 0 if a scale holds for all of K."""
    promotes: bool = False
    """The tensor cores sum fp8 with few bits, so their sums are added in fp32 after each step."""


class AtenCall(NamedTuple):
    """The call that the graph made."""

    operator: str
    arguments: str
    """JSON, by name. A tensor is `{"tensor": place}` and a type is `{"dtype": name}`."""
    result: int
    """The step that equals its result. Those up to it are the call's own bias and factors."""


class Schedule(NamedTuple):
    tiling: Tiling
    is_swapped: bool = False
    """The kernel computes Bᵀ·Aᵀ. wgmma takes no fewer than 64 rows, but as few as 8 columns."""

    @property
    def is_vectors(self) -> bool:
        """Its tiles are too small for tensor cores."""
        return self.tiling.block_m < _FEWEST_MMA_ROWS

    def __str__(self) -> str:
        m, n, k, warps, _, splits = self.tiling
        notes = [f"split {splits}"] * (splits > 1) + ["swapped"] * self.is_swapped
        return " ".join([f"{m}x{n}x{k} w{warps}", *notes])


class Recipe(NamedTuple):
    aten: AtenCall
    product: Product
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    """Steps. Each is stored row-major, in the shape of the product."""


def encode(recipe: Recipe, schedule: Schedule, is_dynamic: bool) -> str:
    return json.dumps([VERSION, recipe, schedule, is_dynamic], separators=(",", ":"))


def decode(text: str) -> tuple[Recipe, Schedule, bool]:
    try:
        version, *fields = frozen(json.loads(text))
        if version != VERSION:
            raise Error(f"this graph holds a GEMM of format {version!r}, and tilec reads {VERSION}; compile it again")
        (aten, product, inputs, steps, outputs), (tiling, is_swapped), is_dynamic = fields
        inputs, steps = tuple(map(Input._make, inputs)), tuple(map(Step._make, steps))
        recipe = Recipe(AtenCall(*aten), Product(*product), inputs, steps, outputs)
        return recipe, Schedule(Tiling(*tiling), is_swapped), is_dynamic
    except (TypeError, ValueError):
        raise Error(f"this is not the recipe of a GEMM: {text[:80]!r}") from None


def frozen(value: Any) -> Any:
    return tuple(map(frozen, value)) if isinstance(value, list) else value
