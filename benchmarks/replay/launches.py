"""A recorded launch, and the file that holds them: JSON, compressed by xz, whose checksum shows any damage."""

import dataclasses
import functools
import hashlib
import json
import lzma
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FORMAT, VERSION, SUFFIX = "tilec-launches", 1, ".launches"


class ReplayError(Exception):
    """A mistake in the command or in its input."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """All of it is plain JSON. `capture` says how values are written."""

    name: str
    target: str
    functions: list[dict[str, Any]]
    """The kernel, and then whatever it or its arguments can call."""
    arguments: list[Any]
    keywords: dict[str, Any]
    grid: list[int] | None

    @functools.cached_property
    def digest(self) -> str:
        """Of all but the name."""
        return digest_of([self.target, self.functions, self.arguments, self.keywords, self.grid])

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def digest_of(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:24]


def write_whole(path: Path, content: bytes) -> None:
    """No reader sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    unfinished.write_bytes(content)
    unfinished.replace(path)


def write(path: Path, launches: Iterable[Launch]) -> None:
    content = {"format": FORMAT, "version": VERSION, "launches": [launch.to_json() for launch in launches]}
    write_whole(path, lzma.compress(json.dumps(content).encode()))


def read(path: Path) -> list[Launch]:
    try:
        content = json.loads(lzma.decompress(path.read_bytes()))
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] != VERSION:
            raise ReplayError(f"{path} is of version {content['version']}, and this replay reads version {VERSION}")
        return [Launch(**fields) for fields in content["launches"]]
    except OSError as error:
        raise ReplayError(f"cannot read {path}: {error.strerror}") from None
    except (lzma.LZMAError, ValueError, KeyError, TypeError) as error:
        raise ReplayError(f"{path} is damaged, or is no file of launches: {error}") from None
