"""Every environment variable that tilec reads. Each is read at each use, so a change takes effect at once."""

import os
from collections.abc import Collection
from pathlib import Path

from tilec.errors import Error
from tilec.options import PLANNINGS
from tilec.targets import TARGETS

BACKENDS = ("cuda", "interp", "sim")
CHECKS = ("races", "nan")
_MOST_DEFAULT_JOBS = 16

stands_in = False
"""Set by `tilec.compat.install`. Triton's own variables are read only then."""

LAUNCH_VARIABLES = (b"TILEC_BACKEND", b"TILEC_TARGET")
"""Those that a warm launch watches, through `raw_variable`: `os.environ.get` would take a microsecond for each."""
raw_variable = getattr(os.environ, "_data", os.environb).get


def backend() -> str | None:
    """What runs kernels. None means the GPU if there is one, else the interpreter."""
    return _choice("TILEC_BACKEND", BACKENDS) or ("interp" if stands_in and _flag("TRITON_INTERPRET") else None)


def options_from_triton() -> dict[str, object]:
    """The defaults of launch options that Triton's variables set."""
    if not stands_in:
        return {}
    found: dict[str, object] = {"debug": True} if _flag("TRITON_DEBUG") else {}
    if precision := os.environ.get("TRITON_F32_DEFAULT"):
        found["default_dot_input_precision"] = precision
    if os.environ.get("TRITON_DEFAULT_FP_FUSION"):
        found["enable_fp_fusion"] = _flag("TRITON_DEFAULT_FP_FUSION")
    return found


def compat_packages() -> list[str]:
    """Those in which `import triton` gives tilec, in every process that inherits the variable."""
    return os.environ.get("TILEC_COMPAT", "").replace(",", " ").split()


def compat_version() -> str | None:
    return os.environ.get("TILEC_COMPAT_VERSION") or None


def target() -> str | None:
    """What to compile for. None follows the device."""
    return _choice("TILEC_TARGET", TARGETS)


def planning() -> str | None:
    """Who chooses warps and stages, for launches that do not say."""
    return _choice("TILEC_PLANNING", PLANNINGS)


def cache_dir() -> Path | None:
    """Where compiled kernels and tuning results are kept. None if they are not."""
    if os.environ.get("TILEC_CACHE_DIR") == "off":
        return None
    try:
        return (_path("TILEC_CACHE_DIR") or (_path("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilec").absolute()
    except (RuntimeError, OSError):  # There is no home folder, or no current one.
        return None


def cache_bytes() -> int:
    return _integer("TILEC_CACHE_MEGABYTES", 1024) << 20


def jobs() -> int:
    """How many processes may compile at once."""
    return _integer("TILEC_JOBS", min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_JOBS))


def dump_dir() -> Path | None:
    """Where to write the IR after each pass, and each later stage."""
    return _path("TILEC_DUMP_DIR")


def capture_dir() -> Path | None:
    """Where to save the latest launch of each kernel."""
    return _path("TILEC_CAPTURE")


def captured_kernels() -> str:
    """A pattern, as for file names."""
    return os.environ.get("TILEC_CAPTURE_KERNEL") or "*"


def capture_bytes() -> int:
    return _integer("TILEC_CAPTURE_MEGABYTES", 256) << 20


def verify_each() -> bool:
    """Whether to verify the IR after the frontend and after each pass."""
    return _flag("TILEC_VERIFY")


def ptxas() -> Path | None:
    return _path("TILEC_PTXAS")


def ptxas_seconds() -> int:
    return _integer("TILEC_PTXAS_SECONDS", 300)


def sim_seed() -> int:
    """Picks the order in which the simulator runs warps and completes copies."""
    return _integer("TILEC_SIM_SEED", 0)


def sim_profile() -> bool:
    """Whether the simulator prints a profile of each launch."""
    return _flag("TILEC_SIM_PROFILE")


def checks() -> set[str]:
    """The optional checks that the interpreter and the simulator make."""
    words = {word.strip() for word in os.environ.get("TILEC_CHECK", "").split(",")} - {""}
    if unknown := sorted(words.difference(CHECKS)):
        raise Error(f"TILEC_CHECK has {unknown[0]!r}; it must be a comma-separated list of: {', '.join(CHECKS)}")
    return words


def deadlock_seconds() -> int:
    """How long an emulated kernel that is stuck waits for another thread of the host to free it."""
    return _integer("TILEC_DEADLOCK_SECONDS", 3)


def toolkit_roots() -> list[Path]:
    """The CUDA toolkits that the environment names."""
    return [root for name in ("CUDA_HOME", "CUDA_PATH") if (root := _path(name))]


def _choice(name: str, choices: Collection[str]) -> str | None:
    value = os.environ.get(name)
    if value and value not in choices:
        raise Error(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    return value or None


def _path(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(value).expanduser() if value else None


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def _integer(name: str, default: int) -> int:
    value = os.environ.get(name) or str(default)
    if not value.isdecimal():
        raise Error(f"{name} is {value!r}; it must be a whole number")
    return int(value)
