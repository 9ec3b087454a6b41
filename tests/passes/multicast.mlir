// A load is shared when the neighbouring program has the same coordinates.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --multicast \
// RUN:   --print-ir-after=multicast --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      scf.for %[[PROGRAM:[a-z0-9_]+]] =
// CHECK:        arith.xori %[[PROGRAM]],
// CHECK:        arith.cmpi eq
// CHECK:        tile.tma_load
// CHECK:      tile.multicast = true
// CHECK:      load: multicast when two neighbouring programs want the same tile

// Under a causal mask, two programs do not load in step.
// RUN: tilec-opt %S/kernels.py:attention -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16' --multicast --warp-specialize \
// RUN:   --print-ir-after=multicast --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=CAUSAL
// CAUSAL-NOT:  tile.multicast
// CAUSAL:      no multicast, as programs differ in how often they load
