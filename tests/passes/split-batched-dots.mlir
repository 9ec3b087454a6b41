// RUN: tilec-opt %s --split-input-file --split-batched-dots | filecheck %s

// CHECK-LABEL: @batched
// CHECK:       tile.dot{{.*}}batches = 2{{.*}} -> tensor<32x16xf32>
// CHECK-NOT:   tile.dot
// CHECK:       tile.slice{{.*}} -> tensor<2x16x8xf32>
func.func @batched(%x: f16, %y: f16, %z: f32) attributes {tile.kernel} {
  %a = tile.splat %x : f16 -> tensor<2x16x4xf16>
  %b = tile.splat %y : f16 -> tensor<2x4x8xf16>
  %c = tile.splat %z : f32 -> tensor<2x16x8xf32>
  %d = tile.dot %a, %b, %c : tensor<2x16x4xf16>, tensor<2x4x8xf16>, tensor<2x16x8xf32> -> tensor<2x16x8xf32>
  %is_number = arith.cmpf oeq, %d, %d : tensor<2x16x8xf32>
  tile.assert %is_number {message = ""} : tensor<2x16x8xi1>
  return
}

// -----

// CHECK-LABEL: @plain
// CHECK-NOT:   tile.slice
// CHECK:       tile.dot
// CHECK-NOT:   tile.concat
func.func @plain(%x: f16, %y: f16, %z: f32) attributes {tile.kernel} {
  %a = tile.splat %x : f16 -> tensor<16x4xf16>
  %b = tile.splat %y : f16 -> tensor<4x8xf16>
  %c = tile.splat %z : f32 -> tensor<16x8xf32>
  %d = tile.dot %a, %b, %c : tensor<16x4xf16>, tensor<4x8xf16>, tensor<16x8xf32> -> tensor<16x8xf32>
  %is_number = arith.cmpf oeq, %d, %d : tensor<16x8xf32>
  tile.assert %is_number {message = ""} : tensor<16x8xi1>
  return
}
