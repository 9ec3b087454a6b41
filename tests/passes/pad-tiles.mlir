// RUN: tilec-opt %s --split-input-file --pad-tiles | filecheck %s

!row = tensor<931xf32>
!indices = tensor<931xi32>
!pointers = tensor<931x!tile.ptr<f32>>
!mask = tensor<931xi1>

func.func private @add(%a: f32, %b: f32) -> f32 {
  %sum = arith.addf %a, %b : f32
  return %sum : f32
}

// The load is masked in the padding, and the sum sees the one value there that changes nothing.
// CHECK-LABEL: @odd_row
// CHECK-NOT:   tensor<931x
// CHECK:       arith.constant 931 : i32
// CHECK:       arith.cmpi slt
// CHECK:       arith.andi
// CHECK:       %[[ROW:.*]] = tile.load
// CHECK:       arith.constant -0.0
// CHECK:       %[[FILLED:.*]] = arith.select {{.*}}, %[[ROW]],
// CHECK:       tile.reduce %[[FILLED]]
func.func @odd_row(%x: !tile.ptr<f32> {tile.divisibility = 16}, %out: !tile.ptr<f32>) attributes {tile.kernel} {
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

// -----

// CHECK-LABEL: @small_dot
// CHECK:       %[[A:.*]] = arith.select
// CHECK:       %[[B:.*]] = arith.select
// CHECK:       tile.dot %[[A]], %[[B]], {{.*}} : tensor<16x16xf16>, tensor<16x8xf16>, tensor<16x8xf32>
func.func @small_dot(%x: f16, %y: f16, %z: f32) attributes {tile.kernel} {
  %a = tile.splat %x : f16 -> tensor<3x7xf16>
  %b = tile.splat %y : f16 -> tensor<7x5xf16>
  %c = tile.splat %z : f32 -> tensor<3x5xf32>
  %d = tile.dot %a, %b, %c : tensor<3x7xf16>, tensor<7x5xf16>, tensor<3x5xf32> -> tensor<3x5xf32>
  %is_number = arith.cmpf oeq, %d, %d : tensor<3x5xf32>
  tile.assert %is_number {message = ""} : tensor<3x5xi1>
  return
}

// -----

// CHECK-LABEL: @instructions_cover_112
// CHECK-NOT:   arith.select
// CHECK:       tile.dot{{.*}} -> tensor<64x112xf32>
func.func @instructions_cover_112(%x: f16, %y: f16, %z: f32) attributes {tile.kernel} {
  %a = tile.splat %x : f16 -> tensor<64x16xf16>
  %b = tile.splat %y : f16 -> tensor<16x112xf16>
  %c = tile.splat %z : f32 -> tensor<64x112xf32>
  %d = tile.dot %a, %b, %c : tensor<64x16xf16>, tensor<16x112xf16>, tensor<64x112xf32> -> tensor<64x112xf32>
  %is_number = arith.cmpf oeq, %d, %d : tensor<64x112xf32>
  tile.assert %is_number {message = ""} : tensor<64x112xi1>
  return
}
