"""From tile IR with layouts to what one thread does, in `nvvm`, `llvm`, `arith` and `scf`."""
