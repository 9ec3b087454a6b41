// The example of a pass from outside.
// RUN: tilec-opt %S/../../examples/hardware_tanh.py:soft_cap -s '*fp16:16, fp32' \
// RUN:   --load %S/../../examples/hardware_tanh.py --hardware-tanh | filecheck %s
// CHECK-NOT: tile.extern
// CHECK:     tile.inline_ptx{{.*}}tanh.approx.f32
// CHECK-NOT: tile.extern
