// Later rows of a causal mask loop for longer, so along the last axis the order is simply reversed.
// RUN: tilec-opt %S/kernels.py:causal -s '*fp16:16, *fp32:16' --no-persistent \
// RUN:   --print-ir-after=start-longest-first --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s
// CHECK: tile.num_programs
// CHECK: arith.subi
// CHECK: scf.for
// CHECK: the last programs start longest first, along axis 0

// A persistent kernel has an order of its own.
// RUN: tilec-opt %S/kernels.py:causal -s '*fp16:16, *fp32:16' --persistent --emit=nvvm --remarks -o /dev/null 2>&1 \
// RUN:   | filecheck %s --check-prefix=PERSISTENT
// PERSISTENT:     persistent
// PERSISTENT-NOT: longest
