"""GPUs as data: what each can do, how much it holds, and how fast it is.

Code asks a target for the capability or the capacity that it needs, and never for its name.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

from tilec.errors import CompilationError, Error, OutOfResources
from tilec.targets import rates

# The same on every target.
WARP_SIZE = 32
WARPGROUP_WARPS = 4
MAX_WARPS = 32
REGISTERS_PER_BLOCK = 65536
THREAD_REGISTERS = 255
PARTITIONS = 4
"""Of a multiprocessor. Each has a tensor core, and a file that holds all the registers of its warps."""
REGISTER_GRAIN, SHARED_GRAIN = 8, 128
"""A thread's registers, and a block's bytes of shared memory, are given out in multiples of these."""
RESERVED_SHARED_BYTES = 1024
"""What the driver keeps for each block."""
LINE_BYTES = 128
"""Of L1 and L2."""
SECTOR_BYTES, BURST_BYTES = 32, 32
WGMMA_ROWS, WGMMA_COLUMNS = 64, 256
MAX_CLUSTER = 16
MAX_PARAMETER_BYTES = 32_764
"""From PTX 8.1 on. Before that it was 4 KB."""
TENSOR_MAP_BYTES = 128
GRID_PARAMETERS = (4, 4, 4)
"""The bytes of those in which a persistent kernel gets the size of its grid."""

_FP8 = ("f8E4M3FN", "f8E5M2")


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    architecture: str
    """As LLVM and ptxas name it."""
    ptx_version: int

    shared_bytes: int
    """The most that one block may have."""
    resident_threads: int
    """On one multiprocessor, as the next two are."""
    resident_blocks: int
    resident_barriers: int
    """0 where barriers never limit the blocks."""
    multiprocessors: int
    """Of a typical card, for when there is no GPU to ask."""
    l2_bytes: int
    """What a kernel can count on L2 to hold."""
    per_cycle: rates.PerCycle
    per_microsecond: rates.PerMicrosecond

    mma_sync_operands: tuple[str, ...] = ("f16", "bf16", "f32", "f64", "i8")
    """The elements that have an `mma.sync` atom in `layout.atoms`. fp8 that is not here is multiplied as fp16."""
    is_tuned: bool = False
    """Whether kernels have been timed on such a GPU."""
    has_fp8_conversions: bool = False
    has_bf16_conversions: bool = False
    """From integers and f64. Every target converts from f32."""
    has_vector_atomics: bool = False
    """Additions of up to 16 bytes of f16, bf16 or f32. Every target adds a pair of f16."""
    has_stmatrix: bool = False
    has_dependent_launch: bool = False
    """A kernel may start before the one ahead of it has ended."""
    has_clusters: bool = False
    has_tma: bool = False
    has_wgmma: bool = False
    has_warp_roles: bool = False
    """mbarriers that count bytes, and `setmaxnreg`: what a producer of its own needs."""

    @property
    def compute_capability(self) -> tuple[int, int]:
        return divmod(int(self.architecture.removeprefix("sm_").removesuffix("a")), 10)

    @property
    def is_portable(self) -> bool:
        """Whether later GPUs run its PTX."""
        return not self.architecture.endswith("a")

    @property
    def is_outside(self) -> bool:
        """Whether it is a user's, and not one of tilec's own."""
        return self not in _OWN

    def runs_on(self, compute_capability: tuple[int, int]) -> bool:
        own = self.compute_capability
        return compute_capability >= own if self.is_portable else compute_capability == own

    def architecture_allows(self, capability: str) -> bool:
        """Whether the instructions behind a `has_` field exist, even if this target is set to do without them."""
        first = next(target for target in _OWN if getattr(target, capability))
        if capability in ("has_wgmma", "has_warp_roles"):
            return self.architecture == first.architecture
        return self.compute_capability >= first.compute_capability


_AMPERE = Target(
    "sm_80",
    architecture="sm_80",
    ptx_version=81,
    shared_bytes=166_912,
    resident_threads=2048,
    resident_blocks=32,
    resident_barriers=0,
    multiprocessors=108,  # An A100. None was measured, so its L2 and its rates are Hopper's.
    l2_bytes=32 << 20,
    per_cycle=rates.H100_PER_CYCLE,
    per_microsecond=rates.H200_PER_MICROSECOND,
)
_ADA = replace(
    _AMPERE,
    name="sm_89",
    architecture="sm_89",
    ptx_version=84,
    shared_bytes=101_376,
    resident_threads=1536,
    resident_blocks=24,
    multiprocessors=142,  # An L40S. None was measured, so its L2 is Hopper's.
    per_cycle=rates.L40S_PER_CYCLE,
    per_microsecond=rates.L40S_PER_MICROSECOND,
    mma_sync_operands=(*_AMPERE.mma_sync_operands, *_FP8),
    has_fp8_conversions=True,
)
_CAPABILITIES = tuple(field.name for field in fields(Target) if field.name.startswith("has_"))
_HOPPER = replace(
    _AMPERE,
    name="sm_90a",
    architecture="sm_90a",
    ptx_version=84,
    shared_bytes=232_448,
    resident_barriers=64,
    multiprocessors=132,  # An H100 SXM.
    mma_sync_operands=_ADA.mma_sync_operands,
    has_fp8_conversions=True,
    is_tuned=True,
    has_bf16_conversions=True,
    has_vector_atomics=True,
    has_stmatrix=True,
    has_dependent_launch=True,
    has_clusters=True,
    has_tma=True,
    has_wgmma=True,
    has_warp_roles=True,
)
_OWN = (_AMPERE, _ADA, _HOPPER)
TARGETS = {target.name: target for target in _OWN}
DEFAULT_TARGET = "sm_90a"


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise CompilationError(f"unknown target {name!r}; tilec compiles for {', '.join(TARGETS)}")
    return TARGETS[name]


def target_for(compute_capability: tuple[int, int]) -> Target:
    """A GPU with no target of its own gets the oldest: Ada's would leave a larger GPU's shared memory unused."""
    return next((target for target in _OWN if target.compute_capability == compute_capability), _AMPERE)


def define_target(name: str, *, like: str, **changes: Any) -> Target:
    """Adds a target that is `like` another but for the fields given. A name never changes its meaning."""
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name, re.ASCII):
        raise Error(f"a target's name is made of letters, digits and underscores, and {name!r} is not")
    model = target_named(like)
    for field, value in changes.items():
        if field not in vars(model):
            raise Error(f"a target has no field {field!r}; its fields are {', '.join(vars(model))}")
        if type(value) is not (kind := type(getattr(model, field))):
            raise Error(f"the {field} of a target must be of type {kind.__name__}, not {value!r}")
        if kind is int and value < (field != "resident_barriers"):
            raise Error(f"the {field} of a target must be positive, not {value}")
    target = replace(model, name=name, **changes)
    if problem := _impossibility(target):
        raise Error(f"the target {name} cannot be: {problem}")
    if vars(TARGETS.setdefault(name, target)) != vars(target):
        raise Error(f"there is a target named {name} already, with other fields; give this one a new name")
    return TARGETS[name]


def _impossibility(target: Target) -> str | None:
    """LLVM ends the process on an instruction that the architecture lacks."""
    if not re.fullmatch(r"sm_([89]|1\d)\da?", target.architecture, re.ASCII):
        return f"its architecture must be sm_80 or later, not {target.architecture!r}"
    for capability in _CAPABILITIES:
        if getattr(target, capability) and not target.architecture_allows(capability):
            return f"{target.architecture} needs {capability}=False"
    operands = _AMPERE.mma_sync_operands + _FP8 * target.architecture_allows("has_fp8_conversions")
    if not set(_AMPERE.mma_sync_operands) <= set(target.mma_sync_operands) <= set(operands):
        return f"its mma_sync_operands must be {operands}, less any fp8"
    if target.ptx_version < (oldest := _ADA.ptx_version if _FP8[0] in operands else _AMPERE.ptx_version):
        return f"tilec needs a ptx_version of {oldest} or more for {target.architecture}"
    return None


def spare_parameter_bytes(arguments: int) -> int:
    """At least, beside the size of the grid. No argument takes over 8 bytes, with its padding."""
    return MAX_PARAMETER_BYTES - 8 * arguments - sum(GRID_PARAMETERS)


def require_parameters_fit(sizes: Iterable[int]) -> None:
    """`sizes` are the bytes of a kernel's parameters, in order. Each is aligned to its size."""
    end = 0
    for size in sizes:
        end += -end % size + size
    if end > MAX_PARAMETER_BYTES:
        raise OutOfResources(
            f"the kernel's arguments take {end:,} bytes, and a GPU accepts {MAX_PARAMETER_BYTES:,}; "
            "put the numbers or addresses in an array, and load them"
        )
