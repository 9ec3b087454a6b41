// RUN: tilec-opt %S/../../examples/scheduled_matmul.py:scheduled_matmul --num-warps=8 --up-to=demand-tma \
// RUN:   -s '*fp16:16, *fp16:16, *fp16:16, i32:16, i32:16, i32:16, 128, 256, 64, 4' --demand-tma | filecheck %s
// CHECK-NOT: tile.copy
// CHECK:     tile.tma_load %{{\w+}}, %false
// CHECK:     tile.tma_load %{{\w+}}, %true
// CHECK:     tile.tma_store
// CHECK:     tile.multicast = true
