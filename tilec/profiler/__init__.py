"""`tilec profile`: where a kernel's time goes on the GPU."""
