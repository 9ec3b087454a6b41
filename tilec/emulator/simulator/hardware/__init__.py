"""The state of the simulated GPU: blocks, shared memory, barriers, and the clocks that order their use."""
