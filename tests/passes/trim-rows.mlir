// Both loads go before the reduction, and the row is widened again after it.
// RUN: tilec-opt %S/kernels.py:scale_row -s '*fp16:16, *fp16:16, *fp32:16' \
// RUN:   --print-ir-after=trim-rows --emit=nvvm -o /dev/null 2>&1 | filecheck %s
// CHECK: %[[ROW:.*]] = tile.load
// CHECK: tile.load
// CHECK: tile.reduce
// CHECK: arith.extf %[[ROW]] {tile.rematerialized
// CHECK: tile.resident_blocks = 5

// Two rows of fp64 would leave room for one block only.
// RUN: tilec-opt %S/kernels.py:scale_row -s '*fp64:16, *fp64:16, *fp64:16' \
// RUN:   --print-ir-after=trim-rows --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=WIDE
// WIDE: tile.reduce
// WIDE: tile.load
