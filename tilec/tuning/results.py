"""The results of autotuning, kept by the name of the GPU. An exported file has the form of the cache's own."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from tilec import config, forks
from tilec.errors import Error
from tilec.runtime.cache.files import Format, publish, read_bytes

FORMAT = Format("tunings", 1)


class Tuning(TypedDict):
    index: int
    """Of the fastest among the kernel's configs."""
    summary: str
    """For people to read."""
    microseconds: NotRequired[dict[str, float]]
    """Of each candidate by name, where the choice among them is made again at each use."""


Tunings = dict[str, dict[str, Tuning]]
"""By GPU, and then by a fingerprint of the kernel, its configs and the call."""


def saved() -> Tunings:
    path = _path()
    with contextlib.suppress(Error):
        return read(path) if path else {}
    return {}


def add(tunings: Tunings) -> None:
    """Raises OSError. The lock keeps two processes from losing each other's results; a child would inherit it."""
    path = _required_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with forks.postponed(), path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        merged = saved()
        for gpu, results in tunings.items():
            merged.setdefault(gpu, {}).update(results)
        write(path, merged)


def recall(gpu: str, label: str | None) -> Tuning | None:
    return saved().get(gpu, {}).get(label) if label else None


def remember(gpu: str, label: str | None, tuning: Tuning) -> None:
    """Where nothing can be saved, the next process only has to time again."""
    if label and _path():
        with contextlib.suppress(OSError):
            add({gpu: {label: tuning}})


def clear() -> None:
    _required_path().unlink(missing_ok=True)


def read(path: Path) -> Tunings:
    try:
        record = json.loads(read_bytes(path))
        if record["format"] == f"tilec {FORMAT.kind}":
            FORMAT.require_version(path, record["version"])
            return {gpu: {key: _checked(each) for key, each in found.items()} for gpu, found in record["gpus"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise Error(f"{path} is damaged, or is not a file of tilec's tunings")


def write(path: Path, tunings: Tunings) -> None:
    """Plain JSON, so that it can be reviewed and kept under version control."""
    record = {"format": f"tilec {FORMAT.kind}", "version": FORMAT.version, "gpus": tunings}
    publish(path, (json.dumps(record, indent=1, sort_keys=True) + os.linesep).encode())


def _checked(tuning: Any) -> Tuning:
    if type(tuning["index"]) is not int or tuning["index"] < 0:
        raise ValueError
    checked = Tuning(index=tuning["index"], summary=str(tuning["summary"]))
    if "microseconds" in tuning:
        checked["microseconds"] = {name: float(time) for name, time in tuning["microseconds"].items()}
    return checked


def _path() -> Path | None:
    root = config.cache_dir()
    return root and root / f"tunings-{FORMAT.version}.json"


def _required_path() -> Path:
    if path := _path():
        return path
    raise Error("the cache is off; set TILEC_CACHE_DIR to a folder")
