// The accumulator stays in flight across trips, so each trip releases the slot of the one before.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --no-warp-specialize \
// RUN:   --print-ir-after=schedule-mma --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      %[[TOTAL:.*]] = scf.for
// CHECK:        %[[SUM:.*]] = tile.mma_start
// CHECK-NEXT:   tile.mma_wait {{[{].*}}pending = 1
// CHECK:        scf.if
// CHECK-NEXT:     tile.ring_release
// CHECK:        scf.yield %[[SUM]]
// CHECK:      tile.mma_wait %[[TOTAL]]{{.*}}pending = 0

// A result that the same trip reads lands first, and only then is its slot released.
// RUN: tilec-opt %S/kernels.py:powers -s '*fp16:16, i32' \
// RUN:   --print-ir-after=schedule-mma --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=READ
// READ:      %[[SUM:.*]] = tile.mma_start
// READ-NOT:  tile.ring_release
// READ:      %[[LANDED:.*]] = tile.mma_wait %[[SUM]]{{.*}}pending = 0
// READ-NEXT: tile.ring_release
// READ:      arith.truncf %[[LANDED]]
