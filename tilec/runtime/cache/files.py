"""The files that tilec saves: plain data under a version and a checksum, which appear whole or not at all."""

import contextlib
import hashlib
import json
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilec.errors import Error

UNFINISHED = re.compile(r"\.tilec-[0-9a-f]{16}\.part")
"""The name of a file that is being written, or whose writer was killed."""
_HEADER = re.compile(rb"tilec ([a-z-]+) (\d{1,9}) (\S*)")


@dataclass(frozen=True)
class Format:
    """One line, `tilec KIND VERSION SHA-256`, and then compressed JSON."""

    kind: str
    version: int
    oldest: int | None = None
    """The earliest version that is read too, because later ones only add to it."""

    def write(self, path: Path, record: Any) -> int:
        """Gives the file's size. Raises OSError."""
        body = zlib.compress(json.dumps(record).encode(), 1)
        content = f"tilec {self.kind} {self.version} {hashlib.sha256(body).hexdigest()}\n".encode() + body
        publish(path, content)
        return len(content)

    def read(self, path: Path) -> Any:
        first_line, _, body = read_bytes(path).partition(b"\n")
        header = _HEADER.fullmatch(first_line)
        if not header or header[1].decode() != self.kind:
            raise Error(f"{path} is not a tilec {self.kind} file")
        self.require_version(path, int(header[2]))
        if header[3].decode(errors="replace") == hashlib.sha256(body).hexdigest():
            with contextlib.suppress(ValueError, zlib.error):
                return json.loads(zlib.decompress(body))
        raise Error(f"{path} is damaged: its contents do not match its checksum")

    def require_version(self, path: Path, found: int) -> None:
        if not (self.oldest or self.version) <= found <= self.version:
            age, remedy = ("a newer", "upgrade tilec") if found > self.version else ("an older", "make it again")
            raise Error(f"{path} is from {age} tilec (format {found}, and this one reads {self.version}); {remedy}")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def publish(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, and never a part. Raises OSError."""
    unfinished = path.with_name(f".tilec-{os.urandom(8).hex()}.part")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise
