// RUN: tilec-opt %s --hoist-loads | filecheck %s

// The first load leaves the loop, and reads nothing if the loop would not run. The loop writes what the second reads.
// CHECK:      %[[RUNS:.*]] = arith.cmpi slt, %start, %stop
// CHECK-NEXT: %[[MASK:.*]] = arith.andi %on, %[[RUNS]]
// CHECK-NEXT: tile.load %x, %[[MASK]]
// CHECK-NEXT: scf.for
// CHECK-NEXT:   tile.load %y
func.func @k(%x: !tile.ptr<i32>, %y: !tile.ptr<i32>, %start: i32, %stop: i32, %on: i1) attributes {tile.kernel} {
  %c1 = arith.constant 1 : i32
  scf.for %i = %start to %stop step %c1 : i32 {
    %step = tile.load %x, %on, %c1 : !tile.ptr<i32>, i1, i32 -> i32
    %total = tile.load %y, %on, %c1 : !tile.ptr<i32>, i1, i32 -> i32
    %next = arith.addi %total, %step : i32
    tile.store %y, %on, %next : !tile.ptr<i32>, i1, i32
  }
  return
}
