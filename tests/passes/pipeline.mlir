// A loop before fills three slots of four. Past the last trip, an empty group keeps the count of the wait right.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --target=sm_80 --num-stages=4 \
// RUN:   --print-ir-after=pipeline --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      %[[AHEAD:.*]] = arith.constant 3 : i32
// CHECK:      scf.for {{.*}} to %[[AHEAD]]
// CHECK:        scf.if
// CHECK:          tile.copy
// CHECK:        else
// CHECK-NEXT:     tile.ring_publish{{.*}}empty = true
// CHECK:      scf.for
// CHECK-NOT:    tile.copy
// CHECK:        tile.ring_wait{{.*}}pending = 2
// CHECK:        scf.if
// CHECK:          tile.copy
// CHECK:      load: prefetched through 4 stages

// A ring of one slot is filled in program order.
// RUN: tilec-opt %S/kernels.py:powers -s '*fp16:16, i32' --target=sm_80 \
// RUN:   --print-ir-after=pipeline --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=WRITTEN
// WRITTEN:      scf.for
// WRITTEN-NOT:    scf.for
// WRITTEN:        tile.copy
// WRITTEN:        tile.ring_wait
// WRITTEN-NOT:    tile.copy
// WRITTEN-NOT:  prefetched through
