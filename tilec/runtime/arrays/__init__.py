"""Arrays of any framework: where they lie, their streams, and their copies between the host and the GPU."""
