// A causal mask is applied only in the tiles where it bites.
// RUN: tilec-opt %S/kernels.py:attention -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16' \
// RUN:   --print-ir-after=skip-masks --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      %[[SCORES:.*]] = tile.mma{{ }}
// CHECK:      scf.if
// CHECK-NEXT:   scf.yield %[[SCORES]]
// CHECK-NEXT: else
// CHECK:        arith.select {{.*}}, %[[SCORES]],
// CHECK:      where: skipped in the tiles that it does not mask

// No corner of a tile speaks for a mask in stripes.
// RUN: tilec-opt %S/kernels.py:attention -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16' -D STRIPED=True \
// RUN:   --print-ir-after=skip-masks --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=STRIPED
// STRIPED:      %[[SCORES:.*]] = tile.mma{{ }}
// STRIPED-NOT:  scf.if
// STRIPED:      arith.select {{.*}}, %[[SCORES]],
// STRIPED-NOT:  where: skipped
