"""From tile IR to a cubin. Importing this package imports neither MLIR nor LLVM."""
