// RUN: tilec-opt %s --prove-signs | filecheck %s

!row = tensor<128xi32>

// The launch checks that the first index cannot wrap. Nothing bounds the second, which starts from memory.
// CHECK: arith.remsi {{.*}} {tile.operand_not_negative = true}
// CHECK: arith.remsi {{[^{]*}} : tensor
// CHECK: tile.not_negative = {{.*}}2147483647{{.*}}programs
func.func @k(%x: !tile.ptr<i32>, %count: i32) attributes {tile.kernel} {
  %true = arith.constant true
  %c128 = arith.constant 128 : i32
  %id = tile.program_id {axis = 0} : i32
  %first = arith.muli %id, %c128 : i32
  %loaded = tile.load %x, %true, %c128 : !tile.ptr<i32>, i1, i32 -> i32
  %i = tile.arange : !row
  %counts = tile.splat %count : i32 -> !row
  %firsts = tile.splat %first : i32 -> !row
  %index = arith.addi %firsts, %i : !row
  %wrapped = arith.remsi %index, %counts : !row
  %starts = tile.splat %loaded : i32 -> !row
  %other = arith.addi %starts, %i : !row
  %unknown = arith.remsi %other, %counts : !row
  return
}
