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
