// The upper band is added before the lower is started, and the slot is held until then.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' -D ROWS=256 -D COLUMNS=128 --num-warps=8 \
// RUN:   --print-ir-after=split-tall-dots --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      "tile.mma"{{.*}} -> tensor<128x128xf32
// CHECK-NOT:  "tile.ring_release"
// CHECK:      %[[UPPER:[0-9]+]] = arith.addf
// CHECK-NEXT: "tile.schedule_fence"(%[[UPPER]])
// CHECK:      "tile.ring_buffer"{{.*}}offset = 16384{{.*}} -> memref<128x64xf16
// CHECK:      "tile.mma"{{.*}} -> tensor<128x128xf32
// CHECK-NEXT: "tile.ring_release"
// CHECK:      %[[LOWER:[0-9]+]] = arith.addf
// CHECK-NEXT: "tile.concat"(%[[UPPER]], %[[LOWER]])
// CHECK:      dot: 128 rows at a time

// A product that fits is left whole.
// RUN: tilec-opt %S/kernels.py:scaled -s '*fp16:16, *fp16:16, *fp32:16, *fp32:16, i32:16' -D ROWS=256 -D COLUMNS=96 --num-warps=8 \
// RUN:   --print-ir-after=split-tall-dots --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=FITS
// FITS:      "tile.mma"{{.*}} -> tensor<256x96xf32
// FITS-NOT:  "tile.concat"
