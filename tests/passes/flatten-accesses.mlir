// A descriptor of rank 3 reaches TMA, for its loads and its store.
// RUN: tilec-opt %S/kernels.py:square_pages -s '*fp16:16, *fp16:16, i32:16' \
// RUN:   --print-ir-after=flatten-accesses --planning=given --remarks --emit=nvvm -o /dev/null 2>&1 | filecheck %s
// CHECK:     tile.load {{.*}} -> tensor<64x64xf16>
// CHECK:     tile.store {{.*}}, tensor<64x64xf16>
// CHECK-DAG: load: TMA
// CHECK-DAG: store: TMA
