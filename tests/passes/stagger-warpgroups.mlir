// A warpgroup has its turn while it starts a trip's two dots, and not while it waits for them.
// RUN: tilec-opt %S/kernels.py:chain -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16, i32' --num-warps=8 --warp-specialize \
// RUN:   --print-ir-after=stagger-warpgroups --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      tile.order_wait
// CHECK-NEXT: tile.mma_start {{.*}} : memref
// CHECK-NOT:  tile.mma_wait
// CHECK:      tile.mma_start {{.*}} : tensor
// CHECK-NEXT: tile.order_arrive
// CHECK:      dot: warpgroups start it in turn

// RUN: tilec-opt %S/kernels.py:chain -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16, i32' --num-warps=8 --warp-specialize --no-ping-pong \
// RUN:   --print-ir-after=stagger-warpgroups --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=FORBIDDEN
// FORBIDDEN:     tile.mma_start
// FORBIDDEN-NOT: tile.order_

// A loop with no arithmetic has nothing to run under another warpgroup's dots.
// RUN: tilec-opt %S/kernels.py:causal -s '*fp16:16, *fp32:16' --num-warps=8 --warp-specialize \
// RUN:   --print-ir-after=stagger-warpgroups --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=FORBIDDEN
