// RUN: tilec-opt %s --split-input-file --split-wide-tiles --remarks 2>&1 | filecheck %s
// RUN: tilec-opt %s --split-input-file --split-wide-tiles --remarks --target=sm_80 2>&1 \
// RUN:   | filecheck %s --check-prefix=AMPERE

!row = tensor<65536xf32>
!indices = tensor<65536xi32>
!pointers = tensor<65536x!tile.ptr<f32>>
!mask = tensor<65536xi1>

func.func private @add(%a: f32, %b: f32) -> f32 {
  %sum = arith.addf %a, %b : f32
  return %sum : f32
}

// CHECK:      a row of 65536 is spread over a cluster of {{[0-9]+}} blocks
// CHECK:      tile.blocks_per_program =

// AMPERE:     a tile of 65536 elements does not fit 4 warps, so it gets
// AMPERE-NOT: blocks_per_program
// AMPERE:     tile.options = {num_warps =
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

// -----

// CHECK:      module attributes {tile.options = {}, tile.passes = "split-wide-tiles"} {
// CHECK-NEXT: @fits
func.func @fits(%x: f16, %y: f16, %z: f32) attributes {tile.kernel} {
  %a = tile.splat %x : f16 -> tensor<128x16xf16>
  %b = tile.splat %y : f16 -> tensor<16x128xf16>
  %c = tile.splat %z : f32 -> tensor<128x128xf32>
  %d = tile.dot %a, %b, %c : tensor<128x16xf16>, tensor<16x128xf16>, tensor<128x128xf32> -> tensor<128x128xf32>
  %is_number = arith.cmpf oeq, %d, %d : tensor<128x128xf32>
  tile.assert %is_number {message = ""} : tensor<128x128xi1>
  return
}
