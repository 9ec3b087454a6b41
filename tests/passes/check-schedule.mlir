// The ring moves to the top, and the compiler's own rearrangements are turned off.
// RUN: tilec-opt %S/../../examples/scheduled_matmul.py:scheduled_matmul --num-warps=8 \
// RUN:   -s '*fp16:16, *fp16:16, *fp16:16, i32:16, i32:16, i32:16, 128, 256, 64, 4' --check-schedule | filecheck %s
// CHECK:      func.func
// CHECK:      tile.kernel
// CHECK-NEXT: tile.ring {explicit = true
// CHECK:      overlap = false, persistent = false, ping_pong = false
