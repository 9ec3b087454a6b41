// RUN: tilec-opt %s --split-input-file --assign-layouts | filecheck %s

!row = tensor<1024xf32>
!indices = tensor<1024xi32>
!pointers = tensor<1024x!tile.ptr<f32>>
!mask = tensor<1024xi1>

// Indices and pointers get no layout of their own, and elementwise ops need no conversion.
// CHECK:       #registers0 = #tile.registers<"(128,(4,2)):(4,(1,512))">
// CHECK-LABEL: @aligned
// CHECK:       tile.arange : tensor<1024xi32>
// CHECK:       %[[ROW:.*]] = tile.load{{.*}}vector = 4{{.*}} -> tensor<1024xf32, #registers0>
// CHECK-NEXT:  %[[SQUARE:.*]] = arith.mulf %[[ROW]], %[[ROW]]
// CHECK:       tile.store {{.*}}, %[[SQUARE]]{{.*}}vector = 4
func.func @aligned(%x: !tile.ptr<f32> {tile.divisibility = 16}) attributes {tile.kernel} {
  %true = arith.constant true
  %all = tile.splat %true : i1 -> !mask
  %c0 = arith.constant 0.0 : f32
  %zero = tile.splat %c0 : f32 -> !row
  %i = tile.arange : !indices
  %base = tile.splat %x : !tile.ptr<f32> -> !pointers
  %p = tile.addptr %base, %i : !pointers, !indices -> !pointers
  %row = tile.load %p, %all, %zero : !pointers, !mask, !row -> !row
  %square = arith.mulf %row, %row : !row
  tile.store %p, %all, %square : !pointers, !mask, !row
  return
}

// -----

!row = tensor<64xf32>
!indices = tensor<64xi32>
!pointers = tensor<64x!tile.ptr<f32>>
!mask = tensor<64xi1>

// With more threads than elements, a stride of 0 says which hold copies.
// CHECK:       #registers0 = #tile.registers<"((64,2),1):((1,0),0)">
// CHECK-LABEL: @small_and_unaligned
// CHECK:       tile.load
// CHECK-NOT:   vector = {{[2-9]}}
// CHECK:       -> tensor<64xf32, #registers0>
// CHECK-NOT:   vector = {{[2-9]}}
func.func @small_and_unaligned(%x: !tile.ptr<f32>) attributes {tile.kernel} {
  %true = arith.constant true
  %all = tile.splat %true : i1 -> !mask
  %c0 = arith.constant 0.0 : f32
  %zero = tile.splat %c0 : f32 -> !row
  %i = tile.arange : !indices
  %base = tile.splat %x : !tile.ptr<f32> -> !pointers
  %p = tile.addptr %base, %i : !pointers, !indices -> !pointers
  %row = tile.load %p, %all, %zero : !pointers, !mask, !row -> !row
  tile.store %p, %all, %row : !pointers, !mask, !row
  return
}
