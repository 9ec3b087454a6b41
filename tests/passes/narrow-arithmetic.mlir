// RUN: tilec-opt %s --narrow-arithmetic | filecheck %s

// A byte times a bf16 is exact in fp32, so either way it is rounded once.
// CHECK:     %[[CODES:.*]] = arith.sitofp %codes : tensor<16x16xi8> to tensor<16x16xbf16>
// CHECK:     %[[WEIGHTS:.*]] = arith.mulf %[[CODES]], %scales
// CHECK:     tile.dot %[[WEIGHTS]]
// What is added to could lose its rounding to a fused multiply-add.
// CHECK:     arith.truncf
// CHECK:     arith.addf
func.func @k(%at: !tile.ptr<i8>, %from: !tile.ptr<bf16>, %to: !tile.ptr<f32>, %on: i1) attributes {tile.kernel} {
  %mask = tile.splat %on : i1 -> tensor<16x16xi1>
  %no_codes = arith.constant dense<0> : tensor<16x16xi8>
  %no_scales = arith.constant dense<0.0> : tensor<16x16xbf16>
  %zero = arith.constant dense<0.0> : tensor<16x16xf32>
  %0 = tile.splat %at : !tile.ptr<i8> -> tensor<16x16x!tile.ptr<i8>>
  %1 = tile.splat %from : !tile.ptr<bf16> -> tensor<16x16x!tile.ptr<bf16>>
  %2 = tile.splat %to : !tile.ptr<f32> -> tensor<16x16x!tile.ptr<f32>>
  %codes = tile.load %0, %mask, %no_codes : tensor<16x16x!tile.ptr<i8>>, tensor<16x16xi1>, tensor<16x16xi8> -> tensor<16x16xi8>
  %scales = tile.load %1, %mask, %no_scales : tensor<16x16x!tile.ptr<bf16>>, tensor<16x16xi1>, tensor<16x16xbf16> -> tensor<16x16xbf16>
  %3 = arith.sitofp %codes : tensor<16x16xi8> to tensor<16x16xf32>
  %4 = arith.extf %scales : tensor<16x16xbf16> to tensor<16x16xf32>
  %5 = arith.mulf %3, %4 : tensor<16x16xf32>
  %6 = arith.truncf %5 : tensor<16x16xf32> to tensor<16x16xbf16>
  %7 = tile.dot %6, %scales, %zero : tensor<16x16xbf16>, tensor<16x16xbf16>, tensor<16x16xf32> -> tensor<16x16xf32>
  tile.store %2, %mask, %7 : tensor<16x16x!tile.ptr<f32>>, tensor<16x16xi1>, tensor<16x16xf32>
  %8 = arith.mulf %4, %3 : tensor<16x16xf32>
  %9 = arith.truncf %8 : tensor<16x16xf32> to tensor<16x16xbf16>
  %10 = arith.addf %9, %scales : tensor<16x16xbf16>
  tile.store %1, %mask, %10 : tensor<16x16x!tile.ptr<bf16>>, tensor<16x16xi1>, tensor<16x16xbf16>
  return
}
