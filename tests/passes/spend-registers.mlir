// RUN: tilec-opt %S/kernels.py:column_sums -s '*fp16:16, *fp32:16, i32' --planning=model \
// RUN:   --print-ir-after=spend-registers --emit=ptx 2>&1 | filecheck %s
// CHECK: tile.load {{.*}}tile.last_to_start
// CHECK: tile.resident_blocks = [[BLOCKS:[2-9]]]
// CHECK: .minnctapersm [[BLOCKS]]

// A loop with a dot has its loads prefetched instead.
// RUN: tilec-opt %S/kernels.py:powers -s '*fp16:16, i32' --emit=ptx | filecheck %s --check-prefix=DOT
// DOT: .entry powers
// DOT-NOT: .minnctapersm
