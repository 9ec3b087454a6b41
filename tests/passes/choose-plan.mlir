// A program of 128 elements takes one warp, and shares a block with others.
// RUN: tilec-opt %S/kernels.py:normalise -s '*fp32:16' --planning=model \
// RUN:   --print-ir-after=choose-plan --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK: tile.programs_per_block
// CHECK: plan: 1 warp, {{.*}} programs to a block, in place of 4 warps

// RUN: tilec-opt %S/kernels.py:normalise -s '*fp32:16' --planning=given \
// RUN:   --emit=ptx --remarks 2>&1 | filecheck %s --check-prefix=GIVEN
// GIVEN-NOT: programs to a block
// GIVEN: .reqntid 128
