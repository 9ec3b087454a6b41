"""`tilec replay`: runs a launch that TILEC_CAPTURE saved, on whichever backend is active."""

import argparse
import base64
import linecache
from pathlib import Path
from typing import Any

from tilec import dtypes
from tilec.errors import Error

SUMMARY = "run a launch that TILEC_CAPTURE saved, on any backend"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.launch")
    parser.add_argument("--kernel", metavar="FILE.py:KERNEL", help="run this kernel on the saved arguments instead")
    parser.add_argument("--source", action="store_true", help="print the saved source, and run nothing")
    parser.add_argument("--save", type=Path, metavar="FILE.npz", help="write the arrays as the launch leaves them")


def run(flags: argparse.Namespace) -> int:
    import numpy as np

    from tilec.cli.python_kernel import file_and_name, load_kernel
    from tilec.runtime.driver import active_backend
    from tilec.runtime.edited import from_ir
    from tilec.runtime.launch.capture import FORMAT
    from tilec.text import printable

    record = FORMAT.read(flags.file)
    try:
        sources, grid, arrays = dict(record["sources"]), tuple(record["grid"]), _arrays(record)
        saved, remaining = from_ir(record["tile"], filename=str(flags.file)), iter(arrays)
        named = {
            name: next(remaining) if number is None else np.array(number).astype(kind.dtype.numpy).item()
            for (name, kind), number in zip(saved.parameters.items(), record["parameters"], strict=True)
        }
        given = {name: _argument(name, each, arrays) for name, each in record["arguments"].items() if flags.kernel}
    except (LookupError, TypeError, ValueError, StopIteration) as error:
        raise Error(f"{flags.file} is damaged ({error!r})") from None
    if flags.source:
        for file, text in sources.items():
            print(f"# {printable(file)}", *map(printable, text.splitlines()), sep="\n")
        return 0
    after = {name: np.atleast_2d(value)[0] for name, value in named.items() if isinstance(value, np.ndarray)}
    before = {name: value.copy() for name, value in after.items()}
    if flags.kernel:
        kernel: Any = load_kernel(*file_and_name(flags.kernel))[0]
        kernel[grid](**record["options"] | given)
    else:
        for file, text in sources.items():  # Errors then quote the lines as they were.
            linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        saved[grid](*named.values())
    print(f"{saved.__name__} ran on a grid of {grid}, under {active_backend()}")
    for name, old in before.items():
        new = after[name]
        if changed := np.count_nonzero(new.view(f"u{new.itemsize}") != old.view(f"u{new.itemsize}")):
            print(
                f"  {name}: {changed:,} of {new.size:,} elements changed, and {np.count_nonzero(new != new):,} are NaN"
            )
    if flags.save:
        np.savez(flags.save, allow_pickle=False, **after)
    return 0


def _arrays(record: dict[str, Any]) -> list[Any]:
    """Flat views of one block, which overlap and are aligned as the arguments were."""
    import numpy as np

    from tilec.runtime.arrays.staging import ALIGNMENT

    contents = np.frombuffer(base64.b64decode(record["memory"]), np.uint8)
    room = np.zeros(contents.size + ALIGNMENT, np.uint8)
    block = room[-room.ctypes.data % ALIGNMENT :][: contents.size]
    block[:] = contents
    arrays = []
    for name, offset, behind, ahead in record["arrays"]:
        dtype = dtypes.from_name(name).numpy
        if ahead and not 0 <= behind <= offset <= block.size - ahead:
            raise ValueError("an array lies outside the saved memory")
        flat = block[offset : offset + ahead].view(dtype)
        # One with negative strides also reaches the elements before its first.
        arrays.append(
            np.lib.stride_tricks.as_strided(flat, (2, flat.size), (-behind, dtype.itemsize)) if behind else flat
        )
    return arrays


def _argument(name: str, written: Any, arrays: list[Any]) -> Any:
    from tilec.runtime.arrays.descriptor import TensorDescriptor

    match written:
        case ["array", index]:
            return arrays[index]
        case ["type", type_name]:
            return dtypes.from_name(type_name)
        case ["tuple" | "descriptor" as kind, items]:
            parts = [_argument(name, item, arrays) for item in items]
            return tuple(parts) if kind == "tuple" else TensorDescriptor(*parts)
        case ["other", kind]:
            raise Error(f"the argument '{name}' was a {kind}, which is not saved; replay it without --kernel")
    return written
