// RUN: tilec-opt %s --normalize-loops --simplify | filecheck %s

// The pointer follows from the trip, in 64 bits. A value that doubles does not, so it is still carried.
// CHECK-DAG:  %[[ZERO:.*]] = arith.constant 0 : i32
// CHECK:      scf.for %[[TRIP:.*]] = %[[ZERO]] to {{.*}} step %c1_i32 iter_args({{[^,]*}}) -> (i32)
// CHECK:        %[[WIDE:.*]] = arith.extsi %[[TRIP]] : i32 to i64
// CHECK-NEXT:   %[[DISTANCE:.*]] = arith.muli {{.*}}%[[WIDE]]
// CHECK-NEXT:   %[[P:.*]] = tile.addptr %x, %[[DISTANCE]]
// CHECK:        tile.store %[[P]],
func.func @k(%x: !tile.ptr<i32>, %start: i32, %stop: i32, %pitch: i32, %on: i1) attributes {tile.kernel} {
  %c4 = arith.constant 4 : i32
  %last:2 = scf.for %i = %start to %stop step %c4 iter_args(%p = %x, %v = %pitch) -> (!tile.ptr<i32>, i32) : i32 {
    tile.store %p, %on, %v : !tile.ptr<i32>, i1, i32
    %next = tile.addptr %p, %pitch : !tile.ptr<i32>, i32 -> !tile.ptr<i32>
    %doubled = arith.addi %v, %v : i32
    scf.yield %next, %doubled : !tile.ptr<i32>, i32
  }
  return
}
