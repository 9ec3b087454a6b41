// RUN: tilec-opt %s --split-input-file --map-tensor-cores | filecheck %s
// RUN: tilec-opt %s --split-input-file --map-tensor-cores --remarks 2>&1 | filecheck %s --check-prefix=REMARK
// RUN: tilec-opt %s --split-input-file --map-tensor-cores --remarks --target=sm_80 2>&1 \
// RUN:   | filecheck %s --check-prefix=AMPERE

// CHECK:       #shared0 = #tile.shared<1 : i32, 64 : i32>
// CHECK:       #shared1 = #tile.shared<1 : i32, 128 : i32>
// CHECK-LABEL: @large
// CHECK:       %[[A:.*]] = tile.to_shared{{.*}} -> memref<64x32xf16, #shared0>
// CHECK:       %[[B:.*]] = tile.to_shared{{.*}} -> memref<32x64xf16, #shared1>
// CHECK:       tile.mma %[[A]], %[[B]], {{.*}}unit = "wgmma"
// REMARK:      dot: wgmma m64n64k16
// AMPERE:      dot: mma.sync m16n8k16; sm_80 has no wgmma
func.func @large(%x: f16, %y: f16, %z: f32) attributes {tile.kernel} {
  %a = tile.splat %x : f16 -> tensor<64x32xf16>
  %b = tile.splat %y : f16 -> tensor<32x64xf16>
  %c = tile.splat %z : f32 -> tensor<64x64xf32>
  %d = tile.dot %a, %b, %c : tensor<64x32xf16>, tensor<32x64xf16>, tensor<64x64xf32> -> tensor<64x64xf32>
  %is_number = arith.cmpf oeq, %d, %d : tensor<64x64xf32>
  tile.assert %is_number {message = ""} : tensor<64x64xi1>
  return
}

// -----

// wgmma cannot transpose 32-bit elements, so B runs along k.
// CHECK:       #shared1 = #tile.shared<0 : i32,
// CHECK-LABEL: @tf32
// CHECK:       tile.to_shared{{.*}} -> memref<32x64xf32, #shared1>
// REMARK:      dot: wgmma m64n64k8
func.func @tf32(%x: f32, %y: f32, %z: f32) attributes {tile.kernel} {
  %a = tile.splat %x : f32 -> tensor<64x32xf32>
  %b = tile.splat %y : f32 -> tensor<32x64xf32>
  %c = tile.splat %z : f32 -> tensor<64x64xf32>
  %d = tile.dot %a, %b, %c : tensor<64x32xf32>, tensor<32x64xf32>, tensor<64x64xf32> -> tensor<64x64xf32>
  %is_number = arith.cmpf oeq, %d, %d : tensor<64x64xf32>
  tile.assert %is_number {message = ""} : tensor<64x64xi1>
  return
}

// -----

// CHECK-LABEL: @few_rows
// CHECK:       tile.mma {{.*}}unit = "mma.sync"
// REMARK:      dot: mma.sync m16n8k16, some warps repeat others' work{{.*}}; wgmma needs a multiple of 64 rows, not 16
func.func @few_rows(%x: f16, %y: f16, %z: f32) attributes {tile.kernel} {
  %a = tile.splat %x : f16 -> tensor<16x16xf16>
  %b = tile.splat %y : f16 -> tensor<16x8xf16>
  %c = tile.splat %z : f32 -> tensor<16x8xf32>
  %d = tile.dot %a, %b, %c : tensor<16x16xf16>, tensor<16x8xf16>, tensor<16x8xf32> -> tensor<16x8xf32>
  %is_number = arith.cmpf oeq, %d, %d : tensor<16x8xf32>
  tile.assert %is_number {message = ""} : tensor<16x8xi1>
  return
}

// -----

// CHECK-LABEL: @ieee
// CHECK:       tile.mma {{.*}}unit = "fma"
// REMARK:      dot: fma; the tensor cores have no ieee fp32
func.func @ieee(%x: f32, %y: f32, %z: f32) attributes {tile.kernel} {
  %a = tile.splat %x : f32 -> tensor<64x8xf32>
  %b = tile.splat %y : f32 -> tensor<8x64xf32>
  %c = tile.splat %z : f32 -> tensor<64x64xf32>
  %d = tile.dot %a, %b, %c {precision = "ieee"} : tensor<64x8xf32>, tensor<8x64xf32>, tensor<64x64xf32> -> tensor<64x64xf32>
  %is_number = arith.cmpf oeq, %d, %d : tensor<64x64xf32>
  tile.assert %is_number {message = ""} : tensor<64x64xi1>
  return
}
