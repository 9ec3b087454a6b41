// The first trip is peeled. Later ones start both dots before their arithmetic, and one dot is left for the end.
// RUN: tilec-opt %S/kernels.py:attention -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16' --warp-specialize --overlap \
// RUN:   --print-ir-after=overlap-dots --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      tile.role {{.*}}"consumer"
// CHECK:      tile.mma {{.*}} : memref
// CHECK-NOT:  tile.mma
// CHECK:      math.exp2
// CHECK:      scf.for
// CHECK:        tile.mma {{.*}} : memref
// CHECK-NOT:    math.exp2
// CHECK:        tile.mma {{.*}} : tensor
// CHECK:        math.exp2
// CHECK:        scf.yield
// CHECK:      tile.mma {{.*}} : tensor
// CHECK:      dot: overlapped with the next trip's arithmetic

// With one slot, the delayed dot would hold what the producer needs next.
// RUN: tilec-opt %S/kernels.py:attention -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16' --warp-specialize --overlap --num-stages=1 \
// RUN:   --print-ir-after=overlap-dots --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=SHALLOW
// SHALLOW:      tile.mma {{.*}} : memref
// SHALLOW:      math.exp2
// SHALLOW:      tile.mma {{.*}} : tensor
// SHALLOW-NOT:  tile.mma
// SHALLOW: dot: left in its place

// Four trips make one. Each dot but the first starts before the one before it is scaled; a plain loop does the rest.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' --planning=given \
// RUN:   --print-ir-after=overlap-dots --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=SCALED
// SCALED:      tile.role {{.*}}"consumer"
// SCALED:      %[[FIRST:.*]] = tile.mma{{ }}
// SCALED-NOT:  arith.addf
// SCALED:      %[[SECOND:.*]] = tile.mma{{ }}
// SCALED:      arith.mulf %[[FIRST]],
// SCALED:      arith.mulf %[[SECOND]],
// SCALED:      scf.yield
// SCALED:      scf.for
// SCALED:      tile.mma{{ }}
// SCALED:      dot: started before the arithmetic of the trip before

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
// RUN:   --print-ir-after=overlap-dots --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=WIDE
// WIDE:      tile.mma{{ }}
// WIDE-NOT:  tile.mma{{ }}
// WIDE-NOT:  started before
