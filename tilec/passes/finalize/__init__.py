"""Places buffers in shared memory, and orders the accesses to them."""
