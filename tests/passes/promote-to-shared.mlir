// Both operands go straight to shared memory.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' \
// RUN:   --print-ir-after=promote-to-shared --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      scf.for
// CHECK:        %[[A:.*]] = tile.fetch
// CHECK:        %[[B:.*]] = tile.fetch
// CHECK-NEXT:   tile.mma %[[A]], %[[B]],

// An operand that is converted first is fetched too, and read back.
// RUN: tilec-opt %S/kernels.py:ragged -s '*fp16:16, *i8:16, *i32:16, *fp32:16' \
// RUN:   --print-ir-after=promote-to-shared --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=CONVERTED
// CONVERTED:      scf.for
// CONVERTED:        %[[BYTES:.*]] = tile.fetch{{.*}} -> memref<64x64xi8
// CONVERTED:        tile.from_shared %[[BYTES]]
// CONVERTED:        arith.sitofp
// CONVERTED:        tile.to_shared

// A volatile load stays as it is.
// RUN: tilec-opt %S/kernels.py:ragged -s '*fp16:16, *i8:16, *i32:16, *fp32:16' -D VOLATILE=True \
// RUN:   --print-ir-after=promote-to-shared --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=VOLATILE
// VOLATILE:      scf.for
// VOLATILE-NOT:    tile.fetch
// VOLATILE:        tile.load{{.*}}volatile = true

// So is a bias, which only meets the dot's result.
// RUN: tilec-opt %S/kernels.py:biased -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32' \
// RUN:   --print-ir-after=promote-to-shared --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=BIAS
// BIAS: scf.for
// BIAS:   %[[BIAS:.*]] = tile.fetch{{.*}} -> memref<64x64xf32
// BIAS:   tile.from_shared %[[BIAS]]

// With one stage, a small one does better in registers.
// RUN: tilec-opt %S/kernels.py:biased -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16, i32' --num-stages=1 --num-warps=8 \
// RUN:   --planning=given --print-ir-after=promote-to-shared --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=SMALL
// SMALL: scf.for
// SMALL:   tile.load
