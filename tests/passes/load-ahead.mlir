// The first row is loaded before the loop, and each trip loads the next, if there is one, before it reduces its own.
// RUN: tilec-opt %S/kernels.py:centre_rows -s '*fp32:16, *fp32:16, i32' --no-overlap \
// RUN:   --print-ir-after=load-ahead --emit=nvvm -o /dev/null 2>&1 | filecheck %s
// CHECK:      tile.load
// CHECK:      scf.for {{.*}} iter_args(%[[ROW:.*]] = %
// CHECK:        %[[NEXT:.*]] = tile.load
// CHECK:        tile.reduce %[[ROW]]
// CHECK:        scf.yield %[[NEXT]]

// What the loop itself writes is read in its turn.
// RUN: tilec-opt %S/kernels.py:centre_rows -s '*fp32:16, *fp32:16, i32' -D SHIFT=1024 \
// RUN:   --print-ir-after=load-ahead --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=WRITTEN
// WRITTEN-NOT: tile.load
// WRITTEN:     scf.for
// WRITTEN:       tile.load

// A sum within each thread holds up no load, and ptxas batches them.
// RUN: tilec-opt %S/kernels.py:sum_pairs -s '*fp32:16, *fp32:16, i32' --no-overlap \
// RUN:   --print-ir-after=load-ahead --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=WRITTEN

// Bytes are carried as the words in which they arrive.
// RUN: tilec-opt %S/kernels.py:centre_blocks -s '*fp32:16, *i1:16, *fp32:16, i32' -D TRIPS=64 --no-overlap \
// RUN:   --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=BYTES
// BYTES: started one trip early
// BYTES: started one trip early

// A loop whose bounds leave room for one trip has no next one.
// RUN: tilec-opt %S/kernels.py:centre_blocks -s '*fp32:16, *i1:16, *fp32:16, i32' -D TRIPS=1 \
// RUN:   --print-ir-after=load-ahead --emit=nvvm -o /dev/null 2>&1 | filecheck %s --check-prefix=WRITTEN

// Programs that take a few rows each are many, and a second trip's registers would cost some of their blocks.
// RUN: tilec-opt %S/kernels.py:centre_blocks -s '*fp32:16, *i1:16, *fp32:16, i32:16' -D TRIPS=16 --planning=model \
// RUN:   --emit=nvvm --remarks -o /dev/null 2>&1 | filecheck %s --check-prefix=MANY
// MANY: not started early, as other blocks keep memory busy
