// Four trips make one. Each dot but the first starts before the one before it is scaled; a plain loop does the rest.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' --planning=given \
// RUN:   --print-ir-after=interleave-dots --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      tile.role {{.*}}"consumer"
// CHECK:      %[[FIRST:.*]] = tile.mma{{ }}
// CHECK-NOT:  arith.mulf
// CHECK:      %[[SECOND:.*]] = tile.mma{{ }}
// CHECK:      arith.mulf %[[FIRST]],
// CHECK:      tile.mma{{ }}
// CHECK:      arith.mulf %[[SECOND]],
// CHECK:      tile.mma{{ }}
// CHECK:      scf.yield
// CHECK:      scf.for
// CHECK:      tile.mma{{ }}
// CHECK:      dot: started before the arithmetic of the trip before

// A slot goes back as soon as its own dot has landed, while the next is in flight.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' --planning=given \
// RUN:   --print-ir-after=schedule-mma --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=WAITS
// WAITS:      tile.mma_wait{{.*}}pending = 1
// WAITS-NEXT: tile.ring_release
// WAITS:      tile.mma_wait{{.*}}pending = 1
// WAITS:      tile.mma_wait{{.*}}pending = 1
// WAITS:      tile.mma_wait{{.*}}pending = 0

// Two products of 128 x 192 would not fit beside the sum.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' -D ROWS=128 -D COLUMNS=192 --num-warps=8 --planning=given \
// RUN:   --print-ir-after=interleave-dots --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=WIDE
// WIDE:      tile.mma{{ }}
// WIDE-NOT:  tile.mma{{ }}
// WIDE-NOT:  started before
