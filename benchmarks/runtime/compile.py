"""Cold compiles of softmax, matmul and attention, as `benchmarks.compile_time` measures them. Needs no GPU."""

from benchmarks.compile_time import LAUNCHES, measure_compiles
from benchmarks.harness.report import Row
from benchmarks.harness.worker import tell


def main() -> None:
    for kernel, peers in measure_compiles(list(LAUNCHES), ("tilec", "triton")):
        tell(Row("", f"Cold compile of {kernel}", "s", peers))
