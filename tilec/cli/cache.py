"""`tilec cache`: lists or clears the compiled kernels on disk."""

import argparse
import time

from tilec import config
from tilec.errors import Error
from tilec.runtime.cache import store

SUMMARY = "list or clear the compiled kernels on disk"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")


def run(flags: argparse.Namespace) -> int:
    place = store.folder()
    if place is None:
        raise Error("the cache is off; set TILEC_CACHE_DIR to a folder")
    entries = store.entries(place)
    total = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    megabytes = sum(entry.size for entry in entries) / 2**20
    if flags.action == "clear":
        store.trim(place, 0)
        print(f"Removed {total}, {megabytes:.1f} MiB, from {place}")
        return 0
    for entry in entries:
        kernel = store.read(entry.path)
        what = "unreadable"
        if kernel:
            options = kernel.options
            what = f"{options.target:6}  {options.num_warps:2} warps  {options.num_stages} stages  {kernel.name}"
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        print(f"{entry.path.stem[:12]}  {used}  {entry.size / 1024:7.1f} KiB  {what}")
    print(f"{total}, {megabytes:.1f} of {config.cache_bytes() >> 20} MiB, in {place}")
    return 0
