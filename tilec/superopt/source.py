"""Writes a kernel with sizes as `@tilec.jit` source. Shapes and strides are literals in it."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilec.dtypes import DType, float32
from tilec.ops.kernels.rows import LOWEST
from tilec.ops.operands import Operand
from tilec.superopt.arithmetics import Floats
from tilec.superopt.lowering import SPLIT
from tilec.superopt.terms import BINARY, FOLDS, READS, Axes, Stage, Term, View, is_number
from tilec.superopt.tiling import Dot, Tiling

_IMPORTS = "import tilec\nimport tilec.language as tl\n"
_LARGER = """@tilec.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
"""
# A row that is masked throughout with the lowest float needs a shift as low as that.
_LOWEST, _MINUS_INFINITY = repr(LOWEST), '-float("inf")'
_FUNCTIONS = {
    "exp": "tl.exp({0})",
    "square": "{0} * {0}",
    "sqrt": "tl.sqrt({0})",
    "silu": "{0} * tl.sigmoid({0})",
    "gelu": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "finite": f"tl.maximum({{0}}, {_LOWEST})",
}
_KEEP_ZERO = ("square", "sqrt", "silu", "gelu", "relu")
_NOUNS = {"add": "total", "subtract": "difference", "multiply": "product", "divide": "quotient", "matmul": "dot"}


class _Tile(NamedTuple):
    text: str
    axes: tuple[str, ...] = ()
    dtype: DType = float32
    zeroed: Axes = frozenset()
    """The axes past whose ends it is known to hold zeros."""


def module_source(*kernels: str) -> str:
    """The kernels' source, after all that they use."""
    return "\n\n".join([_IMPORTS, *[_LARGER] * any(", larger)" in text for text in kernels), *kernels])


def parameters_of(tiling: Tiling) -> list[str]:
    """The arrays that the kernel takes, in order."""
    read = {view.array for view in tiling.kernel.reads}
    return [name for name in tiling.setting.arrays if name in read] + [view.array for view, _ in tiling.kernel.stores]


def kernel_source(
    name: str, tiling: Tiling, opening: Sequence[str] = (), after_loop: Sequence[str] = (), is_helper: bool = False
) -> str:
    """`opening` holds its first statements. `after_loop` follow its loop, or come next if it has none.

    A helper takes the number of its block first, in place of asking for the program's.
    """
    parameters = ["block"] * is_helper + [f"{array}_ptr" for array in parameters_of(tiling)]
    body = _Writer(tiling, "block" if is_helper else "tl.program_id(0)").body(after_loop)
    return (
        "\n    ".join([f"@tilec.jit\ndef {name}({', '.join(parameters)}):", f'"""{tiling}."""', *opening, *body]) + "\n"
    )


def side_by_side_source(name: str, tilings: Sequence[Tiling], opening: Sequence[str], after_loop: Sequence[str]) -> str:
    """One kernel that gives each tiling a run of its programs. It takes the arrays of each in turn."""
    helpers, parameters, lines, first = [], [], list(opening), 0
    for number, tiling in enumerate(tilings):
        helpers.append(kernel_source(f"{name}_part_{number}", tiling, (), after_loop, is_helper=True))
        parameters += (own := [f"{array}_{number}_ptr" for array in parameters_of(tiling)])
        test = f"{'elif' if number else 'if'} tl.program_id(0) < {first + tiling.blocks}:"
        lines += ["else:" if tiling is tilings[-1] else test]
        lines += [f"    {name}_part_{number}(tl.program_id(0) - {first}, {', '.join(own)})"]
        first += tiling.blocks
    return "\n\n".join([*helpers, "\n    ".join([f"@tilec.jit\ndef {name}({', '.join(parameters)}):", *lines]) + "\n"])


class _Writer:
    def __init__(self, tiling: Tiling, block: str) -> None:
        self._tiling, self._kernel, self._block = tiling, tiling.kernel, block
        self._has_loop = tiling.sizes.trips > 1
        straight: list[str] = []
        self._lines = {stage: [] if self._has_loop else straight for stage in Stage}
        self._stage = Stage.BEFORE
        self._tiles: dict[Term, _Tile] = {}
        self._variables: dict[tuple[Stage, str], str] = {}
        self._fades: dict[Term, _Tile] = {}
        self._numbers = itertools.count(1)

    def body(self, after_loop: Sequence[str]) -> list[str]:
        self._place_block()
        # Reads come first, since none can be moved past a reduction's barrier, and so they would wait in turn.
        for term in sorted(self._kernel.terms, key=lambda term: term.op not in READS):
            self._stage = term.stage
            self._tiles[term] = self._tile(term)
        self._stage = Stage.AFTER
        for view, term in self._kernel.stores:
            self._store(view, term)
        if not self._has_loop:
            return [*after_loop, *self._lines[Stage.BEFORE]]
        loop = [f"for trip in range({self._tiling.sizes.trips}):", *(f"    {line}" for line in self._lines[Stage.LOOP])]
        return [*self._lines[Stage.BEFORE], *loop, *after_loop, *self._lines[Stage.AFTER]]

    def _place_block(self) -> None:
        inner = self._tiling.blocks
        for axis, count in self._tiling.grid.items():
            is_outermost, inner = inner == self._tiling.blocks, inner // count
            if count > 1:
                place = self._block + f" // {inner}" * (inner > 1) + f" % {count}" * (not is_outermost)
                self._write(f"{axis}_block = {place}")

    def _write(self, line: str, stage: Stage | None = None) -> None:
        self._lines[self._stage if stage is None else stage].append(line)

    def _named(self, noun: str, text: str) -> str:
        if (self._stage, text) not in self._variables:
            self._variables[self._stage, text] = name = f"{noun}_{next(self._numbers)}"
            self._write(f"{name} = {text}")
        return self._variables[self._stage, text]

    def _index(self, axis: str) -> _Tile:
        """Source for the indices along an axis of a tile in this stage."""
        tiling = self._tiling
        if axis not in tiling.spans:
            return _Tile(f"{SPLIT}_block")
        is_stepped = self._stage == Stage.LOOP and axis in tiling.steps
        stage, name = (Stage.LOOP, f"{axis}_step") if is_stepped else (Stage.BEFORE, axis)
        length, dimension = tiling.lengths(stage)[axis], SPLIT if axis in self._kernel.split else axis
        parts = [_times(f"{dimension}_block", tiling.spans[axis])] * (tiling.grid.get(dimension, 1) > 1)
        parts += [_times("trip", length)] * (is_stepped and self._has_loop) + [f"tl.arange(0, {length})"] * (length > 1)
        if (line := f"{name} = {' + '.join(parts) or 0}") not in self._lines[stage]:
            self._write(line, stage)
        return _Tile(name, (axis,) * (length > 1))

    def _inside(self, axis: str, order: Sequence[str]) -> list[str]:
        """Source for the bounds check along an axis, if it needs one."""
        if axis not in self._tiling.spans or not self._tiling.is_ragged(axis, self._stage):
            return []
        return [f"{_aligned(self._index(axis), order)} < {self._tiling.extents[axis]}"]

    def _access(self, view: View, order: Sequence[str], tests: list[str]) -> tuple[str, str]:
        """The pointers, and the mask as a keyword."""
        strides = [(axis, stride) for axis, stride in zip(view.axes, self._array(view).strides) if axis]
        strides.sort(key=lambda pair: pair[0] in order)
        offsets = [_times(_aligned(self._index(axis), order), stride) for axis, stride in strides]
        tests = [*tests, *(test for axis in view.named for test in self._inside(axis, order))]
        mask = " & ".join(f"({test})" if len(tests) > 1 else test for test in tests)
        return " + ".join([f"{view.array}_ptr", *offsets]), f", mask={mask}" * bool(tests)

    def _array(self, view: View) -> Operand:
        return self._tiling.setting.arrays[view.array]

    def _order(self, view: View) -> tuple[str, ...]:
        return tuple(axis for axis in view.named if self._tiling.lengths(self._stage).get(axis, 1) > 1)

    def _tile(self, term: Term) -> _Tile:
        op, args = term.op, [self._tiles[arg] for arg in term.args]
        if is_number(term):
            return _Tile(_literal(self._number(term)))
        if op in READS:
            order = self._order(term.detail)
            pointers, mask = self._access(term.detail, order, [])
            name = self._named(term.detail.array, f"tl.load({pointers}{mask}{', other=0.0' * bool(mask)})")
            return _Tile(name, order, self._array(term.detail).dtype, term.axes)
        if op == "running_max":
            return self._running_max(term, args[0]) if self._has_loop else self._elementwise("finite", args)
        if op.startswith("accumulate"):
            return self._accumulator(term) if self._has_loop else _Tile(args[0].text, args[0].axes)
        if dot := self._tiling.dot(term):
            return self._dot(dot, term.detail)
        if op == "matmul":
            products = self._padded(self._elementwise("multiply", args), term.detail)
            return products if self._tiling.is_deferred(term) else self._folded("sum", term.detail, products)
        if op in FOLDS:
            padded = self._padded(self._widened(args[0]), term.detail, "0.0" if op == "sum" else _MINUS_INFINITY)
            if op == "max" and term.detail in padded.axes and not self._is_shift(term):
                return self._folded(op, term.detail, padded, "tl.reduce({}, {}, larger)")
            return padded if self._tiling.is_deferred(term) else self._folded(op, term.detail, padded)
        return self._elementwise(op, args)

    def _is_shift(self, term: Term) -> bool:
        """Whether a maximum only levels exponentials. Those keep a NaN, so it may use tl.max, which drops one."""
        users = self._kernel.users[term]
        return bool(users) and all(user.op in ("running_max", "finite") for user in users)

    def _number(self, term: Term) -> float:
        if not term.args:
            return float(term.detail if term.op == "constant" else self._tiling.setting.extents[term.detail])
        with np.errstate(all="ignore"):
            return float(Floats(np.float64).apply(term.op, *(np.float64(self._number(arg)) for arg in term.args)))

    def _widened(self, tile: _Tile) -> _Tile:
        if tile.dtype == float32:
            return tile
        return tile._replace(text=self._named("wide", f"{tile.text}.to(tl.float32)"), dtype=float32)

    def _elementwise(self, op: str, args: list[_Tile]) -> _Tile:
        args = [self._widened(arg) for arg in args]
        order = tuple(dict.fromkeys(axis for arg in sorted(args, key=lambda a: -len(a.axes)) for axis in arg.axes))
        template = f"{{0}} {BINARY[op]} {{1}}" if op in BINARY else _FUNCTIONS[op]
        name = self._named(_NOUNS.get(op, op), template.format(*(_aligned(arg, order) for arg in args)))
        keeps_zero = op in _KEEP_ZERO or op in ("add", "subtract", "multiply")
        return _Tile(name, order, zeroed=args[0].zeroed & args[-1].zeroed if keeps_zero else frozenset())

    def _padded(self, tile: _Tile, axis: str, fill: str = "0.0") -> _Tile:
        """Source for the operand, filled past the end of the axis with a value that the reduction ignores."""
        tests = [] if fill == "0.0" and axis in tile.zeroed else self._inside(axis, tile.axes)
        if not tests:
            return tile
        return _Tile(self._named("padded", f"tl.where({tests[0]}, {tile.text}, {fill})"), tile.axes)

    def _folded(self, op: str, axis: str, tile: _Tile, call: str = "tl.{op}({}, {})") -> _Tile:
        if axis not in tile.axes:
            return _Tile(tile.text, tile.axes)
        name = self._named(op, call.format(tile.text, tile.axes.index(axis), op=op))
        return _Tile(name, tuple(each for each in tile.axes if each != axis))

    def _dot(self, dot: Dot, axis: str) -> _Tile:
        dtype, operands = self._tiling.setting.dtype, []
        for term, order in ((dot.left, (dot.rows, axis)), (dot.right, (axis, dot.columns))):
            tile = self._padded(self._tiles[term], axis)
            narrowed = tile.text if tile.dtype == dtype else f"{tile.text}.to(tl.{dtype.numpy.name})"
            operands.append(_aligned(tile._replace(text=narrowed), order))
        operands += ['input_precision="ieee"'] * (dtype == float32)
        return _Tile(self._named("dot", f"tl.dot({', '.join(operands)})"), (dot.rows, dot.columns))

    def _carried(self, noun: str, like: _Tile, first: str) -> _Tile:
        name, shape = f"{noun}_{next(self._numbers)}", tuple(self._tiling.lengths(Stage.LOOP)[a] for a in like.axes)
        self._write(f"{name} = tl.full({shape}, {first}, tl.float32)", Stage.BEFORE)
        return _Tile(name, like.axes)

    def _running_max(self, term: Term, share: _Tile) -> _Tile:
        share = self._widened(share)
        peak = self._carried("peak", share, _LOWEST)
        raised = self._named("raised", f"tl.maximum({peak.text}, {share.text})")
        self._fades[term] = _Tile(self._named("fade", f"tl.exp({peak.text} - {raised})"), share.axes)
        self._write(f"{peak.text} = {raised}")
        return peak

    def _accumulator(self, term: Term) -> _Tile:
        operand, share = term.args[0], self._tiles[term.args[0]]
        if term.op == "accumulate_max" and operand.op == "running_max":
            return share
        total = self._carried("accumulator", share, _MINUS_INFINITY if term.op == "accumulate_max" else "0.0")
        if term.op == "accumulate_max":
            update = f"= tl.maximum({total.text}, {share.text}, propagate_nan=tl.PropagateNan.ALL)"
        elif term.op == "accumulate_faded":
            update = f"= {total.text} * {_aligned(self._fades[term.args[1]], share.axes)} + {share.text}"
        else:
            update = f"+= {share.text}"
        self._write(f"{total.text} {update}", Stage.LOOP)
        return self._folded("sum", operand.detail, total) if self._tiling.is_deferred(operand) else total

    def _store(self, view: View, term: Term) -> None:
        order, grid = self._order(view), self._tiling.grid
        first_only = [f"{axis}_block == 0" for axis, count in grid.items() if count > 1 and axis not in view.axes]
        pointers, mask = self._access(view, order, first_only)
        self._write(f"tl.store({pointers}, {_aligned(self._tiles[term], order)}{mask})")


def _aligned(tile: _Tile, order: Sequence[str]) -> str:
    """Source for the value, with its axes in this order and an extent of 1 for those that it lacks."""
    text, own = tile.text, tuple(axis for axis in order if axis in tile.axes)
    if own != tile.axes:
        text = f"tl.trans({text})" if len(own) == 2 else f"tl.permute({text}, {tuple(map(tile.axes.index, own))})"
    if own and len(own) < len(order):
        text += f"[{', '.join(':' if axis in own else 'None' for axis in order)}]"
    return text


def _times(text: str, factor: int) -> str:
    return text if factor == 1 else f"{text} * {factor}"


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'
