"""`triton.knobs`: groups of settings. Most stand for an environment variable, and setting one sets the variable."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilec.runtime.launch import hooks


class Knobs:
    """Each setting is a default, with its variable if it has one. docs/porting.md says which have an effect."""

    def __init__(self, variables: dict[str, tuple[str, Any]], **plain: Any) -> None:
        vars(self).update(plain, _variables=variables)

    def __getattr__(self, name: str) -> Any:
        if name in hooks.chosen and self is runtime:
            return hooks.chosen[name]
        if name not in vars(self).get("_variables", ()):
            return self._borrowed(name)
        variable, default = self._variables[name]
        if (text := os.environ.get(variable)) is None:
            return default
        return text.lower() in ("1", "true", "yes", "on") if isinstance(default, bool) else text

    def _borrowed(self, name: str) -> Any:
        """The real Triton's value, unless that is an object, such as one of its tools."""
        group = next((key for key, knobs in GROUPS.items() if knobs is self and not name.startswith("_")), None)
        with contextlib.suppress(ImportError, AttributeError, RuntimeError):
            if group:
                value = getattr(getattr(importlib.import_module("triton.knobs"), group), name)
                if isinstance(value, str | int | None):
                    return value
        raise AttributeError(f"the knob {name} is not in tilec, which stands in for Triton here")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in hooks.chosen:
            hooks.choose(name, value)
        elif name not in self._variables:
            vars(self)[name] = value
        elif value is None:
            os.environ.pop(self._variables[name][0], None)
        else:
            os.environ[self._variables[name][0]] = str(int(value) if isinstance(value, bool) else value)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Puts the group's settings back at the end."""
        plain = vars(self) | (hooks.chosen if self is runtime else {})
        saved = {name: os.environ.get(variable) for name, (variable, _) in self._variables.items()}
        try:
            yield
        finally:
            for name in vars(self).keys() - plain.keys():
                del vars(self)[name]
            for name, value in (plain | saved).items():
                setattr(self, name, value)


runtime = Knobs(
    {"interpret": ("TRITON_INTERPRET", False), "debug": ("TRITON_DEBUG", False)},
    **dict.fromkeys(("override_arch", "jit_cache_hook", "jit_post_compile_hook", "add_stages_inspection_hook")),
    kernel_load_start_hook=hooks.HookChain(),
    kernel_load_end_hook=hooks.HookChain(),
    sanitize_overflow=False,
)
GROUPS = {
    "runtime": runtime,
    "language": Knobs(
        {"fp32_default": ("TRITON_F32_DEFAULT", None), "default_fp_fusion": ("TRITON_DEFAULT_FP_FUSION", True)}
    ),
    "autotuning": Knobs({"cache": ("TRITON_CACHE_AUTOTUNING", False), "print": ("TRITON_PRINT_AUTOTUNING", False)}),
    "compilation": Knobs(
        {
            "always_compile": ("TRITON_ALWAYS_COMPILE", False),
            "disable_line_info": ("TRITON_DISABLE_LINE_INFO", False),
            "dump_ir": ("TRITON_KERNEL_DUMP", False),
            "front_end_debugging": ("TRITON_FRONT_END_DEBUGGING", False),
            "instrumentation_mode": ("TRITON_INSTRUMENTATION_MODE", ""),
            "store_binary_only": ("TRITON_STORE_BINARY_ONLY", False),
        },
        listener=None,
    ),
    "cache": Knobs({"dir": ("TRITON_CACHE_DIR", str(Path("~/.triton/cache").expanduser()))}, manager_class=None),
    "nvidia": Knobs({"libdevice_path": ("TRITON_LIBDEVICE_PATH", None), "ptxas_options": ("PTXAS_OPTIONS", None)}),
    **{name: Knobs({}) for name in ("amd", "build", "proton", "redis")},
}
