// RUN: tilec-opt %s --split-input-file --count-whiles | filecheck %s

// CHECK-LABEL: @counts
// CHECK-NOT:   scf.while
// CHECK:       scf.for {{.*}} = %first to %limit step %c4
// CHECK:         tile.store
func.func @counts(%x: !tile.ptr<i32>, %first: i32, %limit: i32, %on: i1) attributes {tile.kernel} {
  %c4 = arith.constant 4 : i32
  %starts = arith.cmpi slt, %first, %limit : i32
  %last = scf.while (%i = %first, %goes_on = %starts) : (i32, i1) -> i32 {
    scf.condition(%goes_on) %i : i32
  } do {
  ^bb0(%i: i32):
    tile.store %x, %on, %i : !tile.ptr<i32>, i1, i32
    %next = arith.addi %i, %c4 : i32
    %again = arith.cmpi slt, %next, %limit : i32
    scf.yield %next, %again : i32, i1
  }
  return
}

// -----

// Something else decides on its first trip.
// CHECK-LABEL: @starts_otherwise
// CHECK:       scf.while
func.func @starts_otherwise(%x: !tile.ptr<i32>, %first: i32, %limit: i32, %on: i1) attributes {tile.kernel} {
  %c4 = arith.constant 4 : i32
  %last = scf.while (%i = %first, %goes_on = %on) : (i32, i1) -> i32 {
    scf.condition(%goes_on) %i : i32
  } do {
  ^bb0(%i: i32):
    tile.store %x, %on, %i : !tile.ptr<i32>, i1, i32
    %next = arith.addi %i, %c4 : i32
    %again = arith.cmpi slt, %next, %limit : i32
    scf.yield %next, %again : i32, i1
  }
  return
}
