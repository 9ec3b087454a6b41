"""What, besides a kernel's text and signature, decides the code that is generated for it."""

from dataclasses import dataclass

from tilec.errors import CompilationError
from tilec.targets import DEFAULT_TARGET, MAX_CLUSTER, MAX_WARPS, Target, target_named

MAX_STAGES = 32
PLANNINGS, TIMED_PLANS = ("model", "given", "timed"), 3


@dataclass(frozen=True)
class Options:
    """A feature set to None is the compiler's choice; True asks for it wherever it is legal, and False forbids it."""

    num_warps: int = 4
    num_stages: int = 3
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    debug: bool = False
    tma: bool | None = None
    warp_specialize: bool | None = None
    persistent: bool | None = None
    multicast: bool | None = None
    ping_pong: bool | None = None
    overlap: bool | None = None
    planning: str = "model"
    """Who chooses warps and stages: the "model", the launch if they are "given", or the clock if they are "timed"."""
    plan_rank: int = 0
    """Takes the model's second choice if 1, and so on. Timed planning sets it."""
    enable_reflect_ftz: bool = True
    """Whether `exp2`, and an `exp` that feeds a dot, may give zero for a subnormal result."""
    default_dot_input_precision: str = "tf32"
    pipeline: str = ""
    """The passes to run in place of the default ones, with semicolons between."""

    # The launch finds these out; a user does not pass them.
    target: str = DEFAULT_TARGET
    shared_limit: int | None = None
    """Bytes of shared memory per block, where the device has less than the target."""
    cluster_limit: int = MAX_CLUSTER
    """The most blocks that one program may be spread over. Part of a GPU may not have room for the largest cluster."""
    aliased: bool = False
    """An argument that the kernel writes overlaps another."""
    wide_offsets: bool = False
    """An argument spans 2**31 elements or more."""
    few_programs: bool = False
    """The grid cannot fill the multiprocessors, so each program must hide its own waits. It changes no result."""
    natural_arguments: bool = True
    """Analyses may assume that an argument or a difference of indices is not negative, which the launch then checks."""
    extra_fetches: bool = True
    """Loads that a dot can do without in shared memory, such as a bias, may be prefetched through it."""

    def __post_init__(self) -> None:
        target_named(self.target)
        _require_count("num_warps", self.num_warps, 1, MAX_WARPS)
        if self.num_warps & (self.num_warps - 1) and self.num_warps % 4:
            raise CompilationError(f"num_warps must be a power of two or a multiple of 4, not {self.num_warps}")
        _require_count("num_stages", self.num_stages, 0, MAX_STAGES)
        if self.cluster_limit not in (1, 2, 4, 8, MAX_CLUSTER):
            raise CompilationError(f"cluster_limit must be 1, 2, 4, 8 or {MAX_CLUSTER}, not {self.cluster_limit!r}")
        if self.maxnreg is not None:
            _require_count("maxnreg", self.maxnreg, 24, 256)
        if self.planning not in PLANNINGS:
            raise CompilationError(f"planning must be one of {', '.join(map(repr, PLANNINGS))}, not {self.planning!r}")
        _require_count("plan_rank", self.plan_rank, 0, TIMED_PLANS - 1)
        if not isinstance(self.pipeline, str):
            raise CompilationError(f"pipeline must be a list of passes, not {self.pipeline!r}")
        for name in FEATURES:
            if not isinstance(getattr(self, name), bool | None):
                raise CompilationError(f"{name} must be True, False or None, not {getattr(self, name)!r}")

    @property
    def shared_bytes(self) -> int:
        return self.shared_limit or self.gpu.shared_bytes

    @property
    def passes(self) -> list[str]:
        return self.pipeline.split(";") if self.pipeline else []

    @property
    def has_outside_passes(self) -> bool:
        """A user's pass may depend on anything, and only the process that defined it can run it."""
        return "@" in self.pipeline

    @property
    def gpu(self) -> Target:
        """What `target` names."""
        return target_named(self.target)


FEATURES = ("tma", "warp_specialize", "persistent", "multicast", "ping_pong", "overlap")
LAUNCH_OPTIONS = (
    *("num_warps", "num_stages", "maxnreg", "enable_fp_fusion", "debug", "pipeline", "planning", "plan_rank"),
    *("enable_reflect_ftz", "default_dot_input_precision"),
    *FEATURES,
)


def _require_count(name: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not low <= value <= high:
        raise CompilationError(f"{name} must be an integer from {low} to {high}, not {value!r}")
