// Two fetches that one dot reads share a slot.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --no-tma --num-stages=4 \
// RUN:   --print-ir-after=assign-rings --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      %[[RING:.*]] = tile.ring {{[{].*}}slots = 4
// CHECK-NOT:  tile.ring{{ }}
// CHECK:      scf.for
// CHECK:        tile.ring_acquire %[[RING]]
// CHECK:        tile.copy
// CHECK:        tile.copy
// CHECK:        tile.ring_publish %[[RING]]
// CHECK:        tile.ring_wait %[[RING]]
// CHECK:        tile.mma
// CHECK-NEXT:   tile.ring_release %[[RING]]

// TMA signals through mbarriers.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --tma \
// RUN:   --print-ir-after=assign-rings --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=TMA
// TMA:      tile.ring {{[{].*}}signal = "mbarriers"
// TMA-NOT:  tile.copy
// TMA:      tile.tma_load

// A load that the loop's own store feeds gets one slot.
// RUN: tilec-opt %S/kernels.py:powers -s '*fp16:16, i32' \
// RUN:   --print-ir-after=assign-rings --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=WRITTEN
// WRITTEN:      tile.ring {{[{].*}}slots = 1{{[,}]}}
// WRITTEN:      load: not prefetched, as a store or an atomic may change what it reads
