// The converted weights become the left operand, and stay in registers.
// RUN: tilec-opt %S/kernels.py:quantised -s '*fp16:16, *i8:16, *fp32:16, i32:16' \
// RUN:   --print-ir-after=swap-operands --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK: %[[WEIGHTS:.*]] = arith.sitofp
// CHECK: tile.dot %[[WEIGHTS]], {{.*}} -> tensor<64x96xf32>
// CHECK: tile.store {{.*}} tensor<64x96xf32>
// CHECK: wgmma m64n96k16, A from registers

// Weights that need no work go straight to shared memory. They still become A, since 96 rows do not suit wgmma.
// RUN: tilec-opt %S/kernels.py:quantised -s '*fp16:16, *fp16:16, *fp32:16, i32:16' \
// RUN:   --print-ir-after=swap-operands --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=PLAIN
// PLAIN: tile.dot {{.*}} -> tensor<64x96xf32>
