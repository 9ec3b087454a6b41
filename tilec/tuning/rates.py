"""The numbers about hardware that the cost model reads."""

# Capacities of a multiprocessor, and of the GPU.
TENSOR_CORES = 4
RESIDENT_THREADS = 2048
THREAD_REGISTERS = 255
WGMMA_ROWS, WGMMA_COLUMNS = 64, 256
L2_CAPACITY = 32 << 20
SECTOR_BYTES, BURST_BYTES = 32, 32


class PerCycle:
    """What one multiprocessor does in a cycle, and times in cycles. Round figures for long GEMMs on an H100."""

    WGMMA_PRODUCTS, MMA_PRODUCTS = 2048, 1024  # Of 16-bit elements. The second is an A100's.
    FMA_PRODUCTS = 128
    SHARED_BYTES, L2_BYTES, DRAM_BYTES, STORED_BYTES = 128, 56, 12, 32
    MULTICAST_TRAFFIC = 0.75
    """The share of the reads from L2 that is left when two blocks share their loads."""
    LOAD_LATENCY, STEP_OVERHEAD, TILE_OVERHEAD, LAUNCH = 900, 24, 400, 4000


class PerMicrosecond:
    """What is done in a microsecond, and times in microseconds. Fitted to `benchmarks.superopt` on an H200."""

    DRAM_BYTES, L2_BYTES = 4.1e6, 7.8e6  # By the whole GPU. The other rates are a multiprocessor's.
    LOADED_BYTES, SHARED_BYTES = 1.2e5, 4.3e5
    WGMMA_PRODUCTS, MMA_PRODUCTS = 6e6, 3e6
    OPERATIONS, OPERATIONS_OF_A_THREAD = 1e5, 900
    LAUNCH, DEPENDENT_LAUNCH = 0.95, 0.25
    LOAD_LATENCY, BUSY_LOAD_LATENCY, MMA_LATENCY = 0.4, 0.6, 0.016
    EXCHANGE = 0.11
    """Of values among a block's threads through shared memory, with its barrier."""
    PARTIAL_SUM = 3.4e-5
    """For a warp to read one of another warp's partial sums."""
    PRODUCER_START, WIDE_PRODUCER_START = 0.45, 3.0
    """To set up producer warps: for one consumer warpgroup, and for several."""
