"""`tilec superopt`: searches for a function's fused kernels, or tunes a saved search."""

import argparse
import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilec import dtypes
from tilec.errors import Error
from tilec.runtime.cache.files import publish

SUMMARY = "search for proved, fused kernels that compute a function of tensors"
_TYPES = {"fp16": dtypes.float16, "bf16": dtypes.bfloat16, "fp32": dtypes.float32}
_MOST_ELEMENTS, _MOST_DIMENSIONS = 1 << 34, 32


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("function", metavar="FILE.py:FUNCTION", help="or the file of a saved search")
    parser.add_argument("shapes", nargs="+", type=_shape, metavar="SHAPE", help="of each argument, as in 8x4096")
    parser.add_argument("--dtype", choices=_TYPES, default="fp16", help="of every argument; fp16 by default")
    parser.add_argument("--seconds", type=float, default=60, help="when to stop with the best so far; 60 by default")
    parser.add_argument("--save", type=Path, metavar="FILE", help="save the search, to tune it elsewhere")
    parser.add_argument("--source", type=Path, metavar="FILE.py", help="write the kernels here, and do not print them")
    parser.add_argument("--draw", type=Path, metavar="FILE.svg", help="draw the kernels")


def run(flags: argparse.Namespace) -> int:
    import numpy as np

    from tilec.superopt.optimized import Optimized, find, load

    is_saved = ":" not in flags.function or Path(flags.function).is_file()
    file, _, name = (flags.function, "", "") if is_saved else flags.function.rpartition(":")
    if is_saved and file.endswith(".py"):
        raise Error(f"name the function as FILE.py:FUNCTION, not as {file!r}")
    taken = {Path(file).resolve(): "the input"}
    for flag in ("save", "source", "draw"):
        if path := getattr(flags, flag):
            if path.is_dir() or not path.parent.is_dir():
                raise Error(f"--{flag} needs a file's name in a folder that exists, not {path}")
            if (other := taken.setdefault(path.resolve(), f"--{flag}")) != f"--{flag}":
                raise Error(f"--{flag} would overwrite {other}, {path}")

    values = np.random.default_rng(0).random(4099).astype(_TYPES[flags.dtype].numpy)
    try:
        arrays = [np.resize(values, shape) for shape in flags.shapes]
    except MemoryError:
        raise Error("there is not enough memory for arrays of these shapes") from None
    if is_saved:
        optimized = load(file)
    else:
        with _progress() as progress:
            optimized = Optimized(find(_function(file, name), arrays, flags.seconds, progress))
    if flags.save:
        optimized.save(flags.save)
    optimized.tune(*arrays)
    if flags.draw:
        publish(flags.draw, optimized.drawing().encode())
    if flags.source:
        publish(flags.source, optimized.source.encode())
    else:
        print(optimized.source)
    print(optimized.report())
    return 0


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is no shape; join positive extents with x, as in 8x4096")
    shape = tuple(map(int, text.split("x")))
    if math.prod(shape) > _MOST_ELEMENTS:
        raise argparse.ArgumentTypeError(f"{text} has more than {_MOST_ELEMENTS} elements")
    if len(shape) > _MOST_DIMENSIONS:
        raise argparse.ArgumentTypeError(f"{text} has more than {_MOST_DIMENSIONS} dimensions")
    return shape


def _function(file: str, name: str) -> Callable[..., Any]:
    from tilec.cli.python_kernel import errors_located, run_file

    function: Callable[..., Any] | None = run_file(file).get(name)
    if not callable(function):
        raise Error(f"{file} has no function named {name!r}")
    return errors_located(file, f"tracing {name}()")(function)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """One changing line on a terminal, and a line for each stage elsewhere."""
    if not sys.stderr.isatty():
        yield lambda stage: print(stage, file=sys.stderr)
        return
    from rich.console import Console

    with Console(stderr=True).status("tracing") as status:
        yield status.update
