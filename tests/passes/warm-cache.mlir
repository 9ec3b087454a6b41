// The loop writes the array that it reads, so no load can start early. Each thread asks for one line.
// RUN: tilec-opt %S/kernels.py:centre_rows -s '*fp32:16, *fp32:16, i32' -D SHIFT=1024 --few-programs \
// RUN:   --print-ir-after=warm-cache --emit=nvvm -o /dev/null 2>&1 | filecheck %s
// CHECK: scf.for
// CHECK:   tile.prefetch {{.*}}run = 32
// CHECK:   tile.load

// RUN: tilec-opt %S/kernels.py:centre_rows -s '*fp32:16, *fp32:16, i32' -D SHIFT=1024 --emit=nvvm \
// RUN:   | filecheck %s --check-prefix=MANY
// MANY-NOT: prefetch

// RUN: tilec-opt %S/kernels.py:sum_listed -s '*fp32:16, *i32:16, *fp32:16, i32' --few-programs \
// RUN:   --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=LOADED
// LOADED: not brought into L2 early, as its address or its mask is loaded

// RUN: tilec-opt %S/kernels.py:centre_rows -s '*fp32:16, *fp32:16, i32' -D SHIFT=1024 --few-programs \
// RUN:   --verify-each-run --grid 1 --argument size=6 --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=RUNS
// RUNS: the result is the same after each
