// The vector gets a tensor map and the scalar does not. Both are read, and multiplied, after the dot has started.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' --planning=given \
// RUN:   --print-ir-after=fetch-small-loads --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      scf.for
// CHECK-NOT:    tile.load
// CHECK:        tile.fetch{{.*}}map = 3{{.*}} -> memref<1x64xf32
// CHECK:        tile.fetch {{[^{]*}} -> memref<1x1xf32
// CHECK-NEXT:   tile.mma{{ }}
// CHECK:        tile.from_shared
// CHECK:        tile.from_shared
// CHECK:        arith.mulf

// They share the slot of the dot's operands.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' --planning=given \
// RUN:   --print-ir-after=assign-rings --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=RING
// RING:      tile.ring {{[{].*}}slot_bytes = 17408
// RING-NOT:  tile.ring{{ }}
// RING:      tile.copy_scalar
// RING-NEXT: tile.ring_publish

// Threads copy a vector that TMA cannot take.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' --planning=given -D SPACING=2 \
// RUN:   --print-ir-after=fetch-small-loads --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=SPACED
// SPACED-NOT:  tile.load
// SPACED:      tile.fetch {{[^{]*}} -> memref<1x64xf32
// SPACED:      load: no TMA, as neither stride is 1

// With no TMA, the vector and both operands share one slot, and so one barrier.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' --planning=given --no-tma \
// RUN:   --print-ir-after=assign-rings --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=COPIED
// COPIED:         tile.ring_acquire
// COPIED-COUNT-3: tile.copy
// COPIED:         tile.ring_wait
// COPIED-NOT:     tile.ring_wait
