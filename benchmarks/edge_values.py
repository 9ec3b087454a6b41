"""Checks that each operation means the same everywhere, for each element type, on awkward values.

    python -m benchmarks.edge_values [type ...]

Constant folding, the simulator and the GPU are compared with the interpreter. Triton is compared with tilec on the GPU,
where it defines the result. With no GPU, the last two are left out. It prints only disagreements, and counts.
"""

import argparse
import collections
import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import tilec.language as tl
from benchmarks.edge_ops import BYTE_FLOATS, OPS, TYPES, VALUES_PER_TYPE, Op, edge_values
from tilec.runtime import driver

CASES = VALUES_PER_TYPE**2
"""Case `i * VALUES_PER_TYPE + j` has the operands `x = values[i]` and `y = values[j]`."""
COMPARISONS = (("folding", "interp"), ("sim", "interp"), ("cuda", "interp"), ("triton", "cuda"))
Results = dict[Op, np.ndarray]
"""For each op, its cases' results widened to 64 bits, and then a code for their type."""

_PRELUDE = f"""
import {{compiler}}
import {{compiler}}.language as tl

@{{compiler}}.jit
def put(out, case, result):
    if result.dtype.is_floating():
        if result.dtype.primitive_bitwidth < 32:
            wide = result.to(tl.float32).to(tl.float64).to(tl.int64, bitcast=True)
        else:
            wide = result.to(tl.float64).to(tl.int64, bitcast=True)
    else:
        wide = result.to(tl.int64)
    tl.store(out + case, wide)

@{{compiler}}.jit
def put_type(out, result):
    if result.dtype.is_floating():
        tl.store(out + {CASES}, -result.dtype.fp_mantissa_width)
    elif result.dtype.is_int_signed():
        tl.store(out + {CASES}, 2 * result.dtype.primitive_bitwidth + 1)
    else:
        tl.store(out + {CASES}, 2 * result.dtype.primitive_bitwidth)

@{{compiler}}.jit
"""
_FLOATS_BY_CODE = {-ml_dtypes.finfo(t.numpy).nmant: t for t in (getattr(tl, name) for name in TYPES) if t.is_floating()}


def _kernel(compiler: str, lines: list[str], folder: Path) -> Any:
    with tempfile.NamedTemporaryFile("w", suffix=".py", dir=folder, delete=False) as file:
        file.write(_PRELUDE.format(compiler=compiler) + "\n    ".join(lines) + "\n")
    spec = importlib.util.spec_from_file_location(Path(file.name).stem, file.name)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.table


def _computing(ops: list[Op], chosen: Callable[[Op], bool], with_types: bool) -> Iterator[str]:
    for row, op in enumerate(ops):
        if chosen(op):
            yield f"put(out + {row * (CASES + 1)}, case, {op.expression})"
            if with_types:
                yield f"put_type(out + {row * (CASES + 1)}, {op.expression})"


def _on_tiles(compiler: str, name: str, ops: list[Op], folder: Path, upload: Callable[[Any], Any]) -> Any:
    """The operands travel as bits, so that no framework has to know their type."""
    values = edge_values(name)
    read = " != 0" if name == "int1" else f".to(tl.{name}, bitcast=True)"
    lines = [
        "def table(out, bits):",
        f"case = tl.arange(0, {CASES})",
        f"x = tl.load(bits + case // {VALUES_PER_TYPE}){read}",
        f"y = tl.load(bits + case % {VALUES_PER_TYPE}){read}",
        *_computing(ops, lambda op: True, with_types=True),
    ]
    out = upload(np.zeros((len(ops), CASES + 1), np.int64))
    _kernel(compiler, lines, folder)[(1,)](out, upload(values.view(f"i{values.itemsize}")), num_warps=CASES // 32)
    return out


def _on_constants(name: str, ops: list[Op], folder: Path) -> Any:
    """What the frontend cannot fold, such as a call of libdevice, is left to the interpreter."""
    values, constant = edge_values(name), f"tl.full((), VALUES[{{}}], tl.{name})"
    if name in BYTE_FLOATS:  # A literal infinity would saturate.
        values, constant = values.view(np.int8), f"tl.full((), VALUES[{{}}], tl.int8).to(tl.{name}, bitcast=True)"
    lines = [
        "def table(out, I: tl.constexpr, VALUES: tl.constexpr):",
        f"x = {constant.format('I')}",
        f"case = I * {VALUES_PER_TYPE}",
        *_computing(ops, lambda op: not op.is_binary, with_types=True),
        f"for j in tl.static_range({VALUES_PER_TYPE}):",
        f"    y = {constant.format('j')}",
        f"    case = I * {VALUES_PER_TYPE} + j",
        *(f"    {line}" for line in _computing(ops, lambda op: op.is_binary, with_types=False)),
        *(f"put_type(out + {row * (CASES + 1)}, {op.expression})" for row, op in enumerate(ops) if op.is_binary),
    ]
    kernel, out = _kernel("tilec", lines, folder), np.zeros((len(ops), CASES + 1), np.int64)
    for index in range(VALUES_PER_TYPE):
        kernel[(1,)](out, index, tuple(values.tolist()))
    return out


def run(runner: str, name: str, folder: Path) -> Results:
    ops = [op for op in OPS if name in op.types]
    os.environ["TILEC_BACKEND"] = runner if runner in ("sim", "cuda") else "interp"
    if runner == "folding":
        ops = [op for op in ops if op.is_folded]
        return dict(zip(ops, _on_constants(name, ops, folder)))
    if runner == "triton":
        import torch

        ops = [op for op in ops if name in (op.triton_types or op.types)]
        return dict(
            zip(ops, _on_tiles("triton", name, ops, folder, lambda x: torch.from_numpy(x).cuda()).cpu().numpy())
        )
    return dict(zip(ops, _on_tiles("tilec", name, ops, folder, lambda x: x)))


def _decoded(row: np.ndarray) -> tuple[np.ndarray, tl.dtype]:
    code = int(row[-1])
    if code < 0:
        return row[:-1].view(np.float64), _FLOATS_BY_CODE[code]
    return row[:-1].view(np.int64 if code % 2 else np.uint64), tl.get_int_dtype(code // 2, bool(code % 2))


def _agree(op: Op, a: np.ndarray, b: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    same = a.view(np.int64) == b.view(np.int64)
    if not dtype.is_floating():
        return same
    with np.errstate(all="ignore"):
        info = ml_dtypes.finfo(dtype.numpy)
        step = float(info.eps) * np.maximum(np.minimum(abs(a), abs(b)), float(info.smallest_normal))
        return same | (np.isnan(a) & np.isnan(b)) | ((a != b) & (abs(a - b) <= op.steps * step))


def compare(name: str, runners: tuple[str, str], results: dict[str, Results], counts: Any) -> Iterator[str]:
    """A line for each op on which the two disagree."""
    values, (first, second) = edge_values(name).tolist(), runners
    for op, row in results[first].items():
        (a, dtype), (b, other_dtype) = _decoded(row), _decoded(results[second][op])
        where = f"{name:10} {op.expression:24} {first} / {second}:"
        cases = {
            case: divmod(case, VALUES_PER_TYPE) for case in range(0, CASES, 1 if op.is_binary else VALUES_PER_TYPE)
        }
        operands = {case: (values[i], values[j])[: 1 + op.is_binary] for case, (i, j) in cases.items()}
        if first == "triton":
            operands = {case: xy for case, xy in operands.items() if op.is_defined(xy[0], xy[-1], getattr(tl, name))}
        counts[runners, "compared"] += len(operands)
        if dtype != other_dtype:
            counts[runners, "differ"] += len(operands)
            yield f"{where} the result is {dtype} / {other_dtype}"
            continue
        agree = _agree(op, a, b, dtype)
        if wrong := [case for case in operands if not agree[case]]:
            counts[runners, "differ"] += len(wrong)
            shown = [f"{_show(*operands[case], between=', ')} -> {_show(a[case], b[case])}" for case in wrong[:2]]
            yield f"{where} {len(wrong)} of {len(operands)}; {'; '.join(shown)}"


def _show(*numbers: Any, between: str = " / ") -> str:
    return between.join(f"{number:.9g}" if isinstance(number, float) else str(number) for number in numbers)


def check_type(name: str) -> tuple[list[str], collections.Counter[Any]]:
    """The disagreements and failures, and the counts for each comparison."""
    runners = ["interp", "folding", "sim"]
    if driver.has_gpu():
        runners += ["cuda", "triton"] if importlib.util.find_spec("triton") else ["cuda"]
    results, lines, counts = {}, [], collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for runner in runners:
            try:
                results[runner] = run(runner, name, Path(folder))
            except Exception as error:
                lines.append(f"{name:10} {runner} FAILED: {type(error).__name__}: {str(error)[-400:]}")
    for pair in COMPARISONS:
        if results.keys() >= set(pair):
            lines += compare(name, pair, results, counts)
    return lines, counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="type", help=f"of {', '.join(TYPES)}; all by default")
    parser.add_argument("--seconds", type=float, default=300, help="gives up on what has not ended by then")
    given = parser.parse_args()
    if unknown := set(given.types) - set(TYPES):
        parser.error(f"there is no type {unknown.pop()}")
    deadline, totals, is_clean = time.monotonic() + given.seconds, collections.Counter(), True
    with contextlib.suppress(ImportError):  # Once, and not in each worker. Neither starts CUDA, so forking is safe.
        importlib.import_module("triton")
        importlib.import_module("torch")
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        for name, pending in [(name, pool.apply_async(check_type, (name,))) for name in given.types or TYPES]:
            try:
                lines, counts = pending.get(max(deadline - time.monotonic(), 0))
            except Exception as error:
                lines, counts = [f"{name:10} FAILED: {error!r}"], {}
            totals.update(counts)
            is_clean &= not lines
            print(*lines, sep="\n", end="\n" * bool(lines), flush=True)
    for pair in COMPARISONS:
        compared = totals[pair, "compared"]
        print(f"{' / '.join(pair):18}", f"{totals[pair, 'differ']} of {compared} differ" if compared else "did not run")
    sys.exit(0 if is_clean else 1)


if __name__ == "__main__":
    main()
