// RUN: tilec-opt %s --wide-offsets --widen-offsets | filecheck %s
// RUN: tilec-opt %s --widen-offsets | filecheck %s --check-prefix=SMALL

// The factors widen before they are multiplied. A comparison sees the whole product, and a store its low half.
// CHECK:      %[[ROW:.*]] = arith.extsi {{.*}} : i32 to i64
// CHECK:      %[[OFFSET:.*]] = arith.muli %[[ROW]], {{.*}} : i64
// CHECK:      arith.trunci %[[OFFSET]] : i64 to i32
// CHECK:      arith.cmpi slt, %[[OFFSET]], {{.*}} : i64
// CHECK:      tile.addptr %x, %[[OFFSET]]
// A product that feeds no address still wraps.
// CHECK:      arith.muli {{.*}} : i32

// SMALL:      tile.program_id{{.*}}
// SMALL-NOT:  i64
// SMALL:      return
func.func @k(%x: !tile.ptr<i32>, %pitch: i32, %count: i32) attributes {tile.kernel} {
  %row = tile.program_id {axis = 0} : i32
  %offset = arith.muli %row, %pitch : i32
  %inside = arith.cmpi slt, %offset, %count : i32
  %p = tile.addptr %x, %offset : !tile.ptr<i32>, i32 -> !tile.ptr<i32>
  %hash = arith.muli %offset, %offset : i32
  tile.store %p, %inside, %hash : !tile.ptr<i32>, i1, i32
  return
}
