// Each load and the store get a tensor map.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' \
// RUN:   --print-ir-after=recognize-views --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      scf.for
// CHECK:        tile.fetch{{.*}}map = 0
// CHECK:        tile.fetch{{.*}}map = 1
// CHECK:      tile.tma_store{{.*}}map = 2
// CHECK-NOT:  tile.store
// CHECK:      load: TMA
// CHECK:      store: TMA

// A fill of 1 keeps the first load from TMA, and not the second.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' -D FILL=1.0 \
// RUN:   --print-ir-after=recognize-views --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=FILL
// FILL:      scf.for
// FILL:        tile.fetch {{[^{]*}} -> memref
// FILL:        tile.fetch{{.*}}map = 0
// FILL:      load: no TMA, as TMA fills with zeros

// Rows of any length may start anywhere.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:4' \
// RUN:   --print-ir-after=recognize-views --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=UNALIGNED
// UNALIGNED:      func.func
// UNALIGNED-NOT:  tile.fetch{{.*}}map =
// UNALIGNED:      load: no TMA, as its rows do not all start on a multiple of 16 bytes

// TMA is not ordered with the stores of threads.
// RUN: tilec-opt %S/kernels.py:powers -s '*fp16:16, i32' \
// RUN:   --print-ir-after=recognize-views --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=WRITTEN
// WRITTEN:      load: no TMA, as another store or an atomic may touch the same memory
