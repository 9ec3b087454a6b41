// Each byte holds two weights along k, so half as many are loaded, in vectors, and they stay in registers.
// RUN: tilec-opt %S/kernels.py:nibbles -s '*fp16:16, *u8:16, *fp32:16, i32:16' \
// RUN:   --print-ir-after=compact-loads --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK: tile.load {{.*}} -> tensor<32x64xi8>
// CHECK: tile.broadcast {{.*}} -> tensor<32x2x64x1xi8>
// CHECK: each element is read once, and repeated 2 x 1
// CHECK: prefetched
// CHECK: wgmma m64n64k16, A from registers

// A trip reads 32 bytes of each row, and the next trips the rest of its line.
// RUN: tilec-opt %S/kernels.py:nibbles -s '*fp16:16, *u8:16, *fp32:16, i32:16' --no-tma --emit=ptx \
// RUN:   | filecheck %s --check-prefix=LINES
// LINES: cp.async.cg.shared.global.L2::128B
