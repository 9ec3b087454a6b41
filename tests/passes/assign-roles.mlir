// RUN: tilec-opt %S/../../examples/scheduled_matmul.py:scheduled_matmul --num-warps=8 \
// RUN:   -s '*fp16:16, *fp16:16, *fp16:16, i32:16, i32:16, i32:16, 128, 256, 64, 4' --assign-roles | filecheck %s
// CHECK:     tile.role {{.*}}"producer"
// CHECK-NOT: tile.mma
// CHECK:     tile.ring_publish
// CHECK-NOT: tile.mma
// CHECK:     tile.role {{.*}}"consumer"
// CHECK-NOT: tile.copy
// CHECK:     tile.mma{{ }}
