"""What `torch.compile(model, backend="tilec")` calls: Inductor, with one more pass."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch

from tilec import torch_private
from tilec.errors import Error
from tilec.inductor.generated import MODES, WHERE_TUNED
from tilec.inductor.graph_pass import GemmPass
from tilec.torch_private import PASS_OPTION, setting

_TUNE, _KERNELS, _SEARCH = "tilec.tune", "tilec.kernels", "tilec.search"


class Backend:
    __name__ = "tilec"

    def __call__(
        self, graph: Any, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        """`mode`, and every option but our own, are Inductor's."""
        options = dict(options or {})
        tunes, kernels = options.pop(_TUNE, True), options.pop(_KERNELS, WHERE_TUNED)
        searches = options.pop(_SEARCH, False)
        if unknown := [name for name in options if name.startswith("tilec")]:
            raise Error(f"the backend has no option {unknown[0]!r}; it has {_TUNE!r}, {_KERNELS!r} and {_SEARCH!r}")
        for name, value in ((_TUNE, tunes), (_SEARCH, searches)):
            if not isinstance(value, bool):
                raise Error(f"the option {name!r} must be True or False, not {value!r}")
        if (kernels := WHERE_TUNED if kernels is True else kernels) not in (False, *MODES):
            raise Error(
                f"the option {_KERNELS!r} must be False or one of {', '.join(map(repr, MODES))}, not {kernels!r}"
            )
        if torch.__version__ >= torch_private.FIRST_UNTESTED:
            warnings.warn(
                f"tilec is not tested with PyTorch {torch.__version__}, so this is plain Inductor", stacklevel=2
            )
            return cast(Callable[..., Any], torch_private.inductor(mode, options)(graph, inputs))
        theirs = options.pop(PASS_OPTION, None) or setting({}, PASS_OPTION) or []
        earlier = theirs if isinstance(theirs, list | tuple) else [theirs]
        inductor = torch_private.inductor(mode, options)
        kernels = kernels if kernels and not setting(inductor.config, "cpp_wrapper") else ""
        inductor.config[PASS_OPTION] = GemmPass(tunes, earlier, _refusal(inductor.config, tunes), kernels, searches)
        compiled: Callable[..., Any] = inductor(graph, inputs)
        return compiled

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        torch_private.free_cuda_graphs()


def _refusal(options: Mapping[str, Any], tunes: bool) -> str:
    """Why these settings leave every GEMM to Inductor, if they do."""
    # The C++ wrapper does not quote a recipe's text, and crashes on a list of one result.
    if setting(options, "cpp_wrapper"):
        return "Inductor's cpp_wrapper cannot call tilec's operator"
    if tunes and (torch.are_deterministic_algorithms_enabled() or setting(options, "deterministic")):
        return f"in deterministic mode no timing may choose the order of a sum; set {_TUNE!r} to False"
    return ""


backend = Backend()
