"""The disk cache: one file for each compiled variant. Whatever is wrong with a file or the folder is only a miss."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tilec import config
from tilec.backend.compiler import CompiledKernel
from tilec.errors import Error
from tilec.language.dependencies import Dependencies
from tilec.language.function import TileFunction
from tilec.options import Options
from tilec.runtime.cache.files import UNFINISHED, Format
from tilec.runtime.cache.fingerprint import Opaque, compiler_fingerprint, fingerprint
from tilec.signature import Constant, Description, Tuple

FORMAT = Format("cache-entry", 1)
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_ABANDONED_SECONDS = 3600
_TRIMS_PER_CAP = 16
_written_since_trim: dict[Path, int] = {}


class Entry(NamedTuple):
    path: Path
    size: int
    used: float
    """When it was last read or written."""


def folder() -> Path | None:
    root = config.cache_dir()
    return root and root / "kernels"


def load_or_build(
    function: TileFunction,
    descriptions: Mapping[str, Description],
    options: Options,
    stage: str,
    dependencies: Dependencies | None = None,
) -> CompiledKernel:
    """The kernel has at least its tile IR, and saves itself as it gains later stages.

    The dependencies gain what the frontend reads, if it runs.
    """
    dependencies = dependencies or dependencies_of(function, descriptions)
    place = None if config.dump_dir() or options.has_outside_passes else folder()
    path = None
    if place and dependencies.is_complete:
        with contextlib.suppress(Opaque):
            path = _path(place, dependencies.digest, dict(descriptions), options, repr(options.gpu))
    kernel = path and read(path)
    if not kernel:
        is_keyed = path is not None if place else dependencies.is_complete
        kernel = _build(function, descriptions, options, stage if is_keyed else "tile", dependencies)
        # Another thread may have changed a value that the kernel reads.
        dependencies.is_complete = dependencies.is_complete and not dependencies.changed()
        # No key describes all that it reads, so its IR is the key.
        if place and not (path and dependencies.is_complete):
            path = _path(place, kernel.name, kernel.asm["tile"], options, repr(options.gpu))
            kernel = read(path) or kernel
    if path:
        kernel.on_progress = functools.partial(_store, path)
        if kernel.seconds and kernel.products.written is not None:
            _store(path, kernel)
        with contextlib.suppress(OSError):
            os.utime(path)
    return kernel


def dependencies_of(function: TileFunction, descriptions: Mapping[str, Description]) -> Dependencies:
    return Dependencies(function, *(value for item in descriptions.values() for value in _constants_in(item)))


def _constants_in(description: Description) -> list[object]:
    if isinstance(description, Tuple):
        return [description.named, *(value for item in description.items for value in _constants_in(item))]
    return [description.value] if isinstance(description, Constant) else []


def read(path: Path) -> CompiledKernel | None:
    try:
        record = FORMAT.read(path)
        return CompiledKernel.from_record(record["kernel"]) if record["key"] == path.stem else None
    except Error:
        return None


def entries(place: Path, name: re.Pattern[str] = _ENTRY) -> list[Entry]:
    """The least recently used first. Files that tilec did not name are never listed, and so never removed."""
    found = []
    with contextlib.suppress(OSError), os.scandir(place) as files:
        for file in files:
            with contextlib.suppress(OSError):  # Another process may remove it meanwhile.
                if name.fullmatch(file.name):
                    found.append(Entry(Path(file.path), file.stat().st_size, file.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def trim(place: Path, limit: int) -> None:
    """Removes entries until at most `limit` bytes are left, and what killed writers left behind. Raises OSError."""
    for unfinished in entries(place, UNFINISHED):
        if time.time() - unfinished.used > _ABANDONED_SECONDS:
            unfinished.path.unlink(missing_ok=True)
    kept = entries(place)
    size = sum(entry.size for entry in kept)
    for entry in kept:
        if limit and size <= limit:
            break
        entry.path.unlink(missing_ok=True)
        size -= entry.size


def _path(place: Path, *inputs: object) -> Path:
    return place / f"{fingerprint(compiler_fingerprint(), *inputs)}.kernel"


def _build(
    function: TileFunction,
    descriptions: Mapping[str, Description],
    options: Options,
    stage: str,
    dependencies: Dependencies,
) -> CompiledKernel:
    from tilec.frontend import build_module

    build = functools.partial(build_module, function, descriptions, options, dependencies)
    return CompiledKernel.build(function.__name__, options, build, stage)


def _store(path: Path, kernel: CompiledKernel) -> None:
    place, cap = path.parent, config.cache_bytes()
    slack = cap // _TRIMS_PER_CAP
    with contextlib.suppress(OSError):
        place.mkdir(parents=True, exist_ok=True)
        size = FORMAT.write(path, {"key": path.stem, "kernel": kernel.to_record()})
        # Listing a full folder is slow, so a process makes some room at its first write and again when that is used up.
        written = _written_since_trim[place] = _written_since_trim.get(place, slack) + size
        if written > slack:
            _written_since_trim[place] = 0
            trim(place, cap - slack)
