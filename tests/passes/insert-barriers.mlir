// RUN: tilec-opt %s --split-input-file --assign-layouts --allocate-shared --insert-barriers | filecheck %s

!row = tensor<1024xf32>
!indices = tensor<1024xi32>
!pointers = tensor<1024x!tile.ptr<f32>>
!mask = tensor<1024xi1>

// Each thread stores where it loaded. Between the gathers, the second reuses the shared memory of the first.
// CHECK-LABEL: @in_place
// CHECK-NOT:   tile.barrier
// CHECK:       tile.gather
// CHECK:       tile.barrier
// CHECK-NEXT:  tile.gather
// CHECK-NOT:   tile.barrier
// CHECK:       tile.store
// CHECK-NOT:   tile.barrier
// CHECK:       tile.load
// CHECK-NOT:   tile.barrier
// CHECK:       tile.store
func.func @in_place(%x: !tile.ptr<f32> {tile.divisibility = 16}) attributes {tile.kernel} {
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
  %again = tile.load %p, %all, %zero : !pointers, !mask, !row -> !row
  tile.store %p, %all, %again : !pointers, !mask, !row
  return
}

// -----

!row = tensor<1024xf32>
!indices = tensor<1024xi32>
!pointers = tensor<1024x!tile.ptr<f32>>
!mask = tensor<1024xi1>

// The load must wait for the store of the trip before, and the store for the load.
// CHECK-LABEL: @shifts_in_a_loop
// CHECK:       scf.for
// CHECK:         tile.barrier
// CHECK-NEXT:    tile.load
// CHECK:         tile.barrier
// CHECK-NEXT:    tile.store
func.func @shifts_in_a_loop(%x: !tile.ptr<f32>, %start: i32, %stop: i32) attributes {tile.kernel} {
  %true = arith.constant true
  %all = tile.splat %true : i1 -> !mask
  %c0 = arith.constant 0.0 : f32
  %zero = tile.splat %c0 : f32 -> !row
  %i = tile.arange : !indices
  %base = tile.splat %x : !tile.ptr<f32> -> !pointers
  %p = tile.addptr %base, %i : !pointers, !indices -> !pointers
  %c1 = arith.constant 1 : i32
  %ones = tile.splat %c1 : i32 -> !indices
  %next = tile.addptr %p, %ones : !pointers, !indices -> !pointers
  scf.for %trip = %start to %stop step %c1 : i32 {
    %row = tile.load %next, %all, %zero : !pointers, !mask, !row -> !row
    tile.store %p, %all, %row : !pointers, !mask, !row
  }
  return
}

// -----

!row = tensor<1024xf32>
!indices = tensor<1024xi32>
!pointers = tensor<1024x!tile.ptr<f32>>
!mask = tensor<1024xi1>

// One tile of pointers, but every thread has the same one.
// CHECK-LABEL: @pointers_repeat
// CHECK:       tile.load
// CHECK:       tile.barrier
// CHECK-NEXT:  tile.store
func.func @pointers_repeat(%x: !tile.ptr<f32>) attributes {tile.kernel} {
  %true = arith.constant true
  %all = tile.splat %true : i1 -> !mask
  %c0 = arith.constant 0.0 : f32
  %zero = tile.splat %c0 : f32 -> !row
  %base = tile.splat %x : !tile.ptr<f32> -> !pointers
  %row = tile.load %base, %all, %zero : !pointers, !mask, !row -> !row
  tile.store %base, %all, %row : !pointers, !mask, !row
  return
}
