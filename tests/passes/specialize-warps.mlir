// The producer only fills, and the consumer does the rest.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --warp-specialize --no-ping-pong \
// RUN:   --print-ir-after=specialize-warps --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      tile.role {{.*}}"producer"
// CHECK:        tile.ring_acquire
// CHECK:        tile.tma_load
// CHECK:        tile.ring_publish
// CHECK-NOT:    tile.mma
// CHECK:      tile.role {{.*}}"consumer"
// CHECK-NOT:    tile.tma_load
// CHECK:        tile.ring_wait
// CHECK:        tile.mma
// CHECK:        tile.ring_release
// CHECK-NOT:    tile.pass_turn

// A consumer passes its turn before it stores.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --warp-specialize --persistent --ping-pong \
// RUN:   --print-ir-after=specialize-warps --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=TURNS
// TURNS:      tile.role {{.*}}copies = 2
// TURNS:      tile.consumer_id
// TURNS:      tile.take_turn
// TURNS:      tile.mma
// TURNS:      tile.pass_turn
// TURNS:      tile.tma_store
// TURNS:      two consumers take turns

// No producer can run ahead of the store that feeds it.
// RUN: tilec-opt %S/kernels.py:powers -s '*fp16:16, i32' --warp-specialize \
// RUN:   --print-ir-after=specialize-warps --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=WRITTEN
// WRITTEN-NOT:  tile.role
// WRITTEN:      load: not prefetched

// A small chain of dots goes without a producer, and shares its multiprocessor instead.
// RUN: tilec-opt %S/kernels.py:chain -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16, i32' --num-warps=8 \
// RUN:   --print-ir-after=specialize-warps --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=PAIRED
// PAIRED-NOT: tile.role
// PAIRED:     tile.planned_blocks = 2
