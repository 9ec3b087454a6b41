"""Cold compiles of softmax, matmul and attention, as `benchmarks.compile_time` measures them. Needs no GPU."""

import statistics

from benchmarks.compile_time import LAUNCHES, measure_compiles
from benchmarks.runtime.rows import emit, surviving

COMPILERS = ("tilec", "triton")


def main() -> None:
    seconds = []
    for kernel, peers in measure_compiles(list(LAUNCHES), COMPILERS):
        with surviving(case := f"Cold compile of {kernel}"):
            if failures := [peers[compiler]["failed"] for compiler in COMPILERS if peers[compiler]["failed"]]:
                raise RuntimeError(failures)
            seconds.append([peers[compiler]["value"] for compiler in COMPILERS])
            emit(case, "s", *seconds[-1], details=peers)
    if len(seconds) == len(LAUNCHES):
        emit("Cold compile, geometric mean", "s", *map(statistics.geometric_mean, zip(*seconds)))


if __name__ == "__main__":
    main()
