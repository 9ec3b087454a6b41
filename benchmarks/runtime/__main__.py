"""Runs each part in a process of its own, and writes runtime.json and runtime.md."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.runtime.rows import PREFIX, markdown

# The parts of a stage run at once. Those that time the GPU have it to themselves.
STAGES = [["compile", "launch_memory", "from_c"], ["launch"], ["first_result"], ["tuning"], ["compile_memory"]]
_SECONDS = {"tuning": 60, "compile_memory": 600}
_USUAL_SECONDS = 40


def main() -> int:
    parts = [part for stage in STAGES for part in stage]
    parser = argparse.ArgumentParser("python -m benchmarks.runtime", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:-1], help="all but the last, by default")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each part's time limit")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []
    for stage in STAGES:
        with ThreadPoolExecutor() as pool:
            for found in pool.map(lambda part: _run(part, flags), [part for part in stage if part in flags.parts]):
                rows += found
        (flags.out / "runtime.json").write_text(json.dumps(rows, indent=1))  # A run cut short leaves what it had.
        (flags.out / "runtime.md").write_text(markdown(rows))
    print(f"\n{markdown(rows)}")
    return int(any("failed" in row for row in rows))


def _run(part: str, flags: argparse.Namespace) -> list[dict[str, Any]]:
    """The rows that it printed, and one more if it failed."""
    start, log = time.monotonic(), flags.out / f"runtime-{part}.log"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches, log.open("w") as output:
        settings = {"TILEC_BACKEND": "cuda", "TILEC_CACHE_DIR": "off", "TRITON_CACHE_DIR": caches}
        command, root = [sys.executable, "-m", f"{__package__}.{part}"], Path(__file__).parents[2]
        child = subprocess.Popen(
            command, cwd=root, env=os.environ | settings, stdout=output, stderr=output, process_group=0
        )
        try:
            trouble = child.wait(_SECONDS.get(part, _USUAL_SECONDS) * flags.patience)
        except subprocess.TimeoutExpired:
            trouble = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    lines = log.read_text(errors="replace").splitlines()
    rows = [json.loads(line.removeprefix(PREFIX)) for line in lines if line.startswith(PREFIX)]
    print(f"{part}: {time.monotonic() - start:.0f} s", flush=True)
    if trouble:
        print(*[line for line in lines if not line.startswith(PREFIX)][-12:], sep="\n", flush=True)
        rows.append({"case": part, "failed": trouble if isinstance(trouble, str) else f"status {trouble}"})
    return rows


if __name__ == "__main__":
    sys.exit(main())
