// The sum and the maximum become one reduction. The last needs the sum, and stays apart.
// RUN: tilec-opt %S/kernels.py:normalize -s '*fp32:16, *fp32:16, *fp32:16' --planning=given \
// RUN:   --print-ir-after=fuse-reductions --emit=nvvm -o /dev/null 2>&1 | filecheck %s
// CHECK:     arith.mulf
// CHECK:     tile.reduce %left, %{{.*}}
// CHECK-NOT: tile.reduce
// CHECK:     math.absf
// CHECK:     tile.reduce
// CHECK-NOT: tile.reduce
