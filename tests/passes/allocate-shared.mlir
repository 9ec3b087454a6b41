// RUN: tilec-opt %s --assign-layouts --allocate-shared | filecheck %s
// RUN: tilec-opt %s --assign-layouts --allocate-shared --shared-limit=1024 | filecheck %s --check-prefix=ROUNDS
// RUN: not tilec-opt %s --assign-layouts --allocate-shared --shared-limit=1000 2>&1 | filecheck %s --check-prefix=FULL
// RUN: tilec-opt %S/kernels.py:attention -s '*fp16:16, *fp16:16, *fp16:16, *fp32:16' --target=sm_80 \
// RUN:   --print-ir-after=allocate-shared --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=LIVE

!row = tensor<1024xf32>
!indices = tensor<1024xi32>
!pointers = tensor<1024x!tile.ptr<f32>>
!mask = tensor<1024xi1>

// One gather is over before the next starts, so the two share their bytes.
// CHECK:      tile.shared_bytes = 4096
// CHECK:      tile.gather{{.*}}tile.offset = [[OFFSET:[0-9]+]]{{[,}]}}
// CHECK:      tile.gather{{.*}}tile.offset = [[OFFSET]]{{[,}]}}

// ROUNDS:     tile.shared_bytes = 1024

// FULL:       error: the kernel needs {{[0-9,]+}} bytes of shared memory, and a block has 1,000
// FULL-NEXT:  tile.gather

// Rings that one loop reads do not.
// LIVE:       tile.ring {{.*}}tile.offset = [[FIRST:[0-9]+]]{{[,}]}}
// LIVE-NOT:   tile.ring {{.*}}tile.offset = [[FIRST]]{{[,}]}}
// LIVE:       scf.for
func.func @k(%x: !tile.ptr<f32> {tile.divisibility = 16}) attributes {tile.kernel} {
  %true = arith.constant true
  %all = tile.splat %true : i1 -> !mask
  %c0 = arith.constant 0.0 : f32
  %zero = tile.splat %c0 : f32 -> !row
  %i = tile.arange : !indices
  %base = tile.splat %x : !tile.ptr<f32> -> !pointers
  %p = tile.addptr %base, %i : !pointers, !indices -> !pointers
  %row = tile.load %p, %all, %zero : !pointers, !mask, !row -> !row
  %once = tile.gather %row, %i {axis = 0} : !row, !indices -> !row
  %twice = tile.gather %once, %i {axis = 0} : !row, !indices -> !row
  tile.store %p, %all, %twice : !pointers, !mask, !row
  return
}
