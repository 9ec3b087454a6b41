// RUN: tilec-opt %s --assign-layouts --allocate-shared --insert-barriers --lower-to-nvvm | filecheck %s
// RUN: not tilec-opt %s --lower-to-nvvm 2>&1 | filecheck %s --check-prefix=EARLY
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --warp-specialize \
// RUN:   --emit=nvvm | filecheck %s --check-prefix=HOPPER
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --target=sm_80 \
// RUN:   --emit=nvvm | filecheck %s --check-prefix=AMPERE

!row = tensor<1024xf32>
!indices = tensor<1024xi32>
!pointers = tensor<1024x!tile.ptr<f32>>
!mask = tensor<1024xi1>

func.func private @add(%a: f32, %b: f32) -> f32 {
  %sum = arith.addf %a, %b : f32
  return %sum : f32
}

// A sum goes across lanes by shuffles, then across warps through shared memory, and one thread stores it.
// CHECK:      llvm.func @k({{.*}}nvvm.kernel
// CHECK-NOT:  = tile.
// CHECK:      ld.global.v4.b32
// CHECK:      nvvm.shfl.sync{{ +}}bfly
// CHECK:      llvm.store {{.*}} !llvm.ptr<3>
// CHECK:      nvvm.barrier0
// CHECK:      llvm.load {{.*}} !llvm.ptr<3>
// CHECK:      "@${{[0-9]}} st.global.b32

// EARLY:      error: lower-to-nvvm needs a layout for every tile that threads hold, which assign-layouts sees to

// HOPPER:     llvm.func @matmul(
// HOPPER:     nvvm.grid_constant
// HOPPER:     nvvm.mbarrier.init
// HOPPER:     nvvm.cp.async.bulk.tensor.shared.cluster.global
// HOPPER:     nvvm.wgmma.fence.aligned
// HOPPER:     wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
// HOPPER:     nvvm.wgmma.commit.group.sync.aligned
// HOPPER:     wgmma.wait_group.sync.aligned 0
// HOPPER:     nvvm.cp.async.bulk.tensor.global.shared.cta

// AMPERE:     llvm.func @matmul
// AMPERE:     nvvm.cp.async.shared.global
// AMPERE:     nvvm.cp.async.wait.group
// AMPERE:     nvvm.ldmatrix
// AMPERE:     mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
func.func @k(%x: !tile.ptr<f32> {tile.divisibility = 16}, %out: !tile.ptr<f32>) attributes {tile.kernel} {
  %true = arith.constant true
  %all = tile.splat %true : i1 -> !mask
  %c0 = arith.constant 0.0 : f32
  %zero = tile.splat %c0 : f32 -> !row
  %i = tile.arange : !indices
  %base = tile.splat %x : !tile.ptr<f32> -> !pointers
  %p = tile.addptr %base, %i : !pointers, !indices -> !pointers
  %row = tile.load %p, %all, %zero : !pointers, !mask, !row -> !row
  %sum = tile.reduce %row {axis = 0, combiner = @add} : !row -> f32
  tile.store %out, %true, %sum : !tile.ptr<f32>, i1, f32
  return
}
