"""The address map. Global addresses are the host's own; the other spaces are windows far above them."""

# As on the GPU, a shared address carries its block's rank, and dynamic shared memory follows a reserved kilobyte.
RANK_SHIFT = 24
SHARED_START = 1024

WINDOW_SHIFT = 56
SHARED_WINDOW, LOCAL_WINDOW, TENSOR_MAP_WINDOW, STRING_WINDOW = (window << WINDOW_SHIFT for window in range(17, 21))
STRING_SHIFT = 32

GENERIC, GLOBAL, SHARED, LOCAL, CLUSTER_SHARED = 0, 1, 3, 5, 7
