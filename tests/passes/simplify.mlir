// RUN: tilec-opt %s --split-input-file --simplify | filecheck %s

// CHECK-LABEL: @folds_and_merges
// CHECK:       %[[SIX:.*]] = arith.constant 6 : i32
// CHECK-NEXT:  %[[SUM:.*]] = arith.addi %n, %[[SIX]]
// CHECK-NEXT:  %[[SQUARE:.*]] = arith.muli %[[SUM]], %[[SUM]]
// CHECK-NEXT:  tile.store %x, %on, %[[SQUARE]]
// CHECK-NEXT:  return
func.func @folds_and_merges(%x: !tile.ptr<i32>, %n: i32, %on: i1) attributes {tile.kernel} {
  %two = arith.constant 2 : i32
  %three = arith.constant 3 : i32
  %six = arith.muli %two, %three : i32
  %sum = arith.addi %n, %six : i32
  %twin = arith.addi %six, %n : i32
  %unused = arith.subi %n, %two : i32
  %square = arith.muli %sum, %twin : i32
  %true = arith.constant true
  scf.if %true {
    tile.store %x, %on, %square : !tile.ptr<i32>, i1, i32
  }
  return
}

// -----

// Adding zero turns -0.0 into 0.0, and two loads may see different values.
// CHECK-LABEL: @hoists_only_what_is_pure
// CHECK:       arith.addf %f
// CHECK:       scf.for
// CHECK-NEXT:    tile.load
// CHECK-NEXT:    tile.store
// CHECK-NEXT:    tile.load
func.func @hoists_only_what_is_pure(%x: !tile.ptr<f32>, %n: i32, %f: f32, %on: i1) attributes {tile.kernel} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %trip = %c0 to %n step %c1 : i32 {
    %zero = arith.constant 0.0 : f32
    %fill = arith.addf %f, %zero : f32
    %before = tile.load %x, %on, %fill : !tile.ptr<f32>, i1, f32 -> f32
    tile.store %x, %on, %fill : !tile.ptr<f32>, i1, f32
    %after = tile.load %x, %on, %fill : !tile.ptr<f32>, i1, f32 -> f32
    %change = arith.subf %after, %before : f32
    tile.store %x, %on, %change : !tile.ptr<f32>, i1, f32
  }
  return
}

// -----

!matrix = tensor<16x16xf32>

// CHECK-LABEL: @accumulates_in_the_dot
// CHECK:       %[[A:.*]] = tile.splat %f
// CHECK-NEXT:  %[[SUM:.*]] = tile.dot %[[A]], %[[A]], %[[A]]
// CHECK-NEXT:  arith.cmpf oeq, %[[SUM]]
func.func @accumulates_in_the_dot(%f: f32) attributes {tile.kernel} {
  %a = tile.splat %f : f32 -> !matrix
  %c0 = arith.constant 0.0 : f32
  %zero = tile.splat %c0 : f32 -> !matrix
  %product = tile.dot %a, %a, %zero : !matrix, !matrix, !matrix -> !matrix
  %sum = arith.addf %a, %product : !matrix
  %is_number = arith.cmpf oeq, %sum, %sum : !matrix
  tile.assert %is_number {message = ""} : tensor<16x16xi1>
  return
}

// -----

// CHECK-LABEL: @narrowed_again
// CHECK:       tile.store %x, %on, %half
// CHECK:       arith.truncf {{.*}} to bf16
func.func @narrowed_again(%x: !tile.ptr<f16>, %y: !tile.ptr<bf16>, %half: f16, %on: i1) attributes {tile.kernel} {
  %wide = arith.extf %half : f16 to f32
  %same = arith.truncf %wide : f32 to f16
  tile.store %x, %on, %same : !tile.ptr<f16>, i1, f16
  %other = arith.truncf %wide : f32 to bf16
  tile.store %y, %on, %other : !tile.ptr<bf16>, i1, bf16
  return
}
