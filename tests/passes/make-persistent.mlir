// The body moves into a loop over programs, and the ring stays outside it.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --persistent \
// RUN:   --print-ir-after=make-persistent --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK:      tile.ring{{ }}
// CHECK:      %[[BLOCK:.*]] = tile.block_id
// CHECK:      %[[BLOCKS:.*]] = tile.num_blocks
// CHECK:      scf.for {{.*}} = %[[BLOCK]] to {{.*}} step %[[BLOCKS]]
// CHECK-NOT:    tile.program_id
// CHECK:        tile.mma
// CHECK:      } {tile.programs = true}
// CHECK:      tile.persistent = true

// Programs of unknown length are left to the hardware.
// RUN: tilec-opt %S/kernels.py:ragged -s '*fp16:16, *i8:16, *i32:16, *fp32:16' --planning=given \
// RUN:   --print-ir-after=make-persistent --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=RAGGED
// RAGGED-NOT:  tile.persistent
// RAGGED:      tile.program_id
// RAGGED:      not persistent, as the length of its loops comes from memory

// The option forbids it.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --no-persistent \
// RUN:   --print-ir-after=make-persistent --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=OFF
// OFF-NOT:  tile.persistent
// OFF:      tile.program_id
// OFF-NOT:  tile.programs

// Programs go in patches, the last of them shorter, even if B follows both axes. Else every column would reread all of A.
// RUN: tilec-opt %S/kernels.py:grouped -s '*fp16:16, *fp16:16, *i32:16, *fp32:16, i32:16' \
// RUN:   --print-ir-after=make-persistent --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=PATCHES
// PATCHES:      tile.num_blocks
// PATCHES:      arith.minui
// PATCHES:      tile.load
