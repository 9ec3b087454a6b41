"""How fast a GPU's units are, for the cost model. Each set says where its figures come from."""

from dataclasses import dataclass, replace

# What layouts are chosen by, alike for every target. They are round figures, in the units that each names.
BARRIER_CYCLES = 8
"""What a barrier costs each warp."""
CONVERSION_INSTRUCTIONS = 16
"""For each element that changes layout through shared memory, with its share of the wait at two barriers."""
SHUFFLE_INSTRUCTIONS, ACCESS_INSTRUCTIONS = 4, 3
"""A shuffle takes a pipe that four partitions share. An element that is accessed alone needs a mask and an address."""
ACCESS_SECTORS, STORED_SECTOR = 8, 2
"""In sectors that are read: the cost of an instruction that accesses global memory, and of a written sector."""
PEELING_TEST, PEELING_BRANCH = 2, 16
"""In the same unit: to test an element's mask for the end of a row, and to branch around a vector that it cuts."""
STAGED_ELEMENT, STAGED_PIECE = 2, 48
"""In the same unit: to pass an unaligned row's element through shared memory, and to set up a warp's piece of it.
On an H100, softmax gains from that at 16 elements to a thread, and loses at 8."""
UNKNOWN_TRIPS = 16
"""What a loop is taken to make if only the launch knows."""


@dataclass(frozen=True)
class PerCycle:
    """What one multiprocessor does in a cycle, and times in cycles. The model of long GEMMs reads these."""

    wgmma_products: float
    """Of 16-bit elements, as `mma_products` are."""
    mma_products: float
    fma_products: float
    shared_bytes: float
    l2_bytes: float
    dram_bytes: float
    stored_bytes: float
    multicast_traffic: float
    """The share of the reads from L2 that is left when two blocks share their loads."""
    load_latency: float
    step_overhead: float
    tile_overhead: float
    launch: float
    # The rest are for the model of plans. `python -m benchmarks.rates` on an H200 bears out `block_interval`,
    # `shuffle_latency` and `barrier_latency`. The five after the first are fitted to timed plans of kernels from
    # other packages. The others are estimates.
    block_interval: float = 140
    """Between the starts of two blocks on one multiprocessor, when all of them are starting blocks."""
    block_latency: float = 1200
    """From the last instruction of a block to the first of the one that takes its place."""
    busy_load_latency: float = 1400
    """While other blocks keep memory busy."""
    tma_issue: float = 100
    """What starting a TMA load costs the warps that also compute."""
    tma_start: float = 1400
    """For a block to set up its mbarriers and fetch its tensor maps."""
    program_overhead: float = 4000
    """What a persistent block leaves exposed in a program of several loops, with no other block to hide it."""
    issue_interval: float = 1.5
    """Between independent instructions of one warp."""
    dependent_latency: float = 5
    shuffle_latency: float = 28
    barrier_latency: float = 30
    cluster_latency: float = 900
    """For the blocks of a cluster to exchange a reduction's partial results, with the wait for the slowest."""
    wgmma_latency: float = 120
    spill_latency: float = 8
    """For each register that is spilled and read back."""
    loop_instructions: float = 12


@dataclass(frozen=True)
class PerMicrosecond:
    """What is done in a microsecond, and times in microseconds. The model of short kernels reads these."""

    dram_bytes: float
    """By the whole GPU, as `l2_bytes` are. The other rates are a multiprocessor's."""
    l2_bytes: float
    loaded_bytes: float
    shared_bytes: float
    wgmma_products: float
    mma_products: float
    operations: float
    operations_of_a_thread: float
    launch: float
    dependent_launch: float
    load_latency: float
    busy_load_latency: float
    mma_latency: float
    exchange: float
    """Of values among a block's threads through shared memory, with its barrier."""
    partial_sum: float
    """For a warp to read one of another warp's partial sums."""
    producer_start: float
    """To set up producer warps for one consumer warpgroup. `wide_producer_start` is for several."""
    wide_producer_start: float


# Round figures for long GEMMs on an H100, not fitted. `mma_products` is an A100's peak.
H100_PER_CYCLE = PerCycle(
    wgmma_products=2048, mma_products=1024, fma_products=128,
    shared_bytes=128, l2_bytes=56, dram_bytes=12, stored_bytes=32, multicast_traffic=0.75,
    load_latency=900, step_overhead=24, tile_overhead=400, launch=4000,
)  # fmt: skip

# Fitted to the times of `benchmarks.superopt` on an H200.
H200_PER_MICROSECOND = PerMicrosecond(
    dram_bytes=4.1e6, l2_bytes=7.8e6, loaded_bytes=1.2e5, shared_bytes=4.3e5,
    wgmma_products=6e6, mma_products=3e6, operations=1e5, operations_of_a_thread=900,
    launch=0.95, dependent_launch=0.25, load_latency=0.4, busy_load_latency=0.6, mma_latency=0.016,
    exchange=0.11, partial_sum=3.4e-5, producer_start=0.45, wide_producer_start=3.0,
)  # fmt: skip

# Not measured. Tensor cores and DRAM are from an L40S's data sheet: 362 TFLOP/s in fp16 and 864 GB/s, over 142
# multiprocessors at 2.52 GHz. The rest is borrowed from above.
L40S_PER_CYCLE = replace(H100_PER_CYCLE, mma_products=512, dram_bytes=2.4)
L40S_PER_MICROSECOND = replace(H200_PER_MICROSECOND, mma_products=1.3e6, dram_bytes=8.64e5)

INSTRUCTIONS = {
    **dict.fromkeys(("divsi", "divui", "remsi", "remui"), 14),
    **dict.fromkeys(("log", "log2", "sin", "cos", "erf", "remf"), 24),
    "exp": 5,
    "exp2": 2,
    "divf": 4,
    "sqrt": 4,
    "rsqrt": 4,
    "truncf": 0.5,
    "bitcast": 0,
    "trunci": 0,
    **dict.fromkeys(("addf", "subf", "mulf"), 0.75),
}
"""For one element of the operators that do not take one, read from the disassembly. Many adds fuse with a multiply."""
LIBRARY_INSTRUCTIONS = 24
REGISTERS_BESIDE_TILES, REGISTERS_OF_AN_ACCESS = 24, 12
"""What a consumer needs for descriptors and counters, and for the addresses and masks of each access by its threads."""
SPILLS_IN_L1_BYTES, SPILLS_BESIDE_A_PRODUCER_BYTES = 96 << 10, 28 << 10
"""What a block may spill before that goes to memory and back. Estimates."""
FREE_SHARED_BYTES = 48 << 10
"""What a multiprocessor's blocks can take between them before loads miss it in L1. An estimate."""
FEW_PROGRAMS = 2
"""For each multiprocessor. On an H200, prefetching into L2 made loops faster up to this many, and slower beyond."""
MODEL_ERROR = 0.15
"""How far off the model of plans is taken to be, when it compares two. The mean error on an H200 was 0.12."""
LEAST_REGISTER_SHARE, HARMLESS_SPILL_BYTES = 0.7, 8
"""Of the registers that `ptxas` takes when it is free to, the least share that it has made do with; and what it may
spill before that costs more than the added blocks gain. From 52 kernels, each timed under two budgets on Hopper."""
SPILL_BYTES_WORTH_A_BLOCK, FEW_WARPS = 40, 12
"""What it may spill for a second resident block, or for one more beside so few warps. From 41 kernels on an H200."""
LOADS_KEPT_TOGETHER = 32
"""Of a copy through registers, how many loads it starts before the first store, when left alone."""
