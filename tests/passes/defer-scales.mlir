// The maximum is of the bare products, unless the scale turns out not to be positive and finite.
// RUN: tilec-opt %S/kernels.py:peaks -s '*fp16:16, *fp16:16, *fp32:16, fp32' \
// RUN:   --print-ir-after=defer-scales --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      %[[PRODUCTS:.*]] = tile.mma{{ }}
// CHECK:      %[[EITHER:.*]] = scf.if
// CHECK-NEXT:   scf.yield %[[PRODUCTS]]
// CHECK:        arith.mulf %[[PRODUCTS]]
// CHECK:      %[[SEEN:.*]] = arith.select {{.*}}, %[[EITHER]],
// CHECK:      %[[PEAKS:.*]] = tile.reduce %[[SEEN]]
// CHECK:      arith.mulf %[[PEAKS]]
// CHECK:      multiply: applied after the maximum

// A finite fill would be scaled too, so a tile that it masks is scaled first.
// RUN: tilec-opt %S/kernels.py:peaks -s '*fp16:16, *fp16:16, *fp32:16, fp32' -D FILL=-1000.0 \
// RUN:   --print-ir-after=defer-scales --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=FINITE
// FINITE:      else
// FINITE:        %[[SCALED:.*]] = arith.mulf
// FINITE-NEXT:   arith.select {{.*}}, %[[SCALED]],
// FINITE:      tile.reduce
