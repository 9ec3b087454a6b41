// With maxnreg set, the model keeps the launch's plan. A slot is 16 KB, so the ring has to give up two of its five.
// RUN: tilec-opt %S/kernels.py:matmul -s '*fp16:16, *fp16:16, *fp32:16, i32:16' --planning=model --maxnreg=255 \
// RUN:   --num-stages=5 --shared-limit=60000 --print-ir-after=fit-rings --emit=nvvm --remarks -o /dev/null 2>&1 \
// RUN:   | filecheck %s
// CHECK: tile.ring {{.*}}slots = 3
// CHECK: shared memory has room for only 3 of its stages
