// RUN: tilec-opt %S/kernels.py:flat_tiles -s '*fp16:16, *fp16:16, *fp32:16, i32, i32' --simplify --nest-loops \
// RUN:   | filecheck %s
// CHECK:     scf.for
// CHECK-NOT:   scf.if
// CHECK:       scf.for
// CHECK:         tile.dot
// CHECK:       }
// CHECK-NOT:   scf.if
// CHECK:       tile.store

// A trip that finishes no tile could not be left out.
// RUN: tilec-opt %S/kernels.py:flat_tiles -s '*fp16:16, *fp16:16, *fp32:16, i32, i32' -D COUNTS=True --simplify \
// RUN:   --nest-loops --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=KEPT
// KEPT: not split into tiles and their steps, as it has effects
