// Two trips' loads come before either's arithmetic, and a plain loop does the trip that may be left over.
// RUN: tilec-opt %S/kernels.py:centre_rows -s '*fp32:16, *fp32:16, i32' \
// RUN:   --print-ir-after=batch-loads --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:     scf.for
// CHECK:       tile.load
// CHECK-NOT:   tile.reduce
// CHECK:       tile.load
// CHECK:       tile.store
// CHECK:       tile.store
// CHECK:     scf.for
// CHECK:       tile.load
// CHECK:       tile.store
// CHECK:     loop: the loads of 2 trips start together

// What the loop itself writes is read in its turn.
// RUN: tilec-opt %S/kernels.py:centre_rows -s '*fp32:16, *fp32:16, i32' -D SHIFT=1024 \
// RUN:   --print-ir-after=batch-loads --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=WRITTEN
// WRITTEN:     tile.load
// WRITTEN-NOT: tile.load
