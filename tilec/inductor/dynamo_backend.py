"""What `torch.compile(model, backend="tilec")` calls: Inductor, with one more pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilec.errors import Error
from tilec.inductor import torch_private
from tilec.inductor.graph_pass import GemmPass
from tilec.inductor.torch_private import PASS_OPTION

_TUNE = "tilec.tune"


class Backend:
    __name__ = "tilec"

    def __call__(
        self, graph: Any, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        """`mode`, and every option but our own, are Inductor's."""
        options = dict(options or {})
        tunes = options.pop(_TUNE, True)
        if unknown := [name for name in options if name.startswith("tilec")]:
            raise Error(f"the backend has no option {unknown[0]!r}; its only one is {_TUNE!r}")
        if not isinstance(tunes, bool):
            raise Error(f"the option {_TUNE!r} must be True or False, not {tunes!r}")
        theirs = options.pop(PASS_OPTION, None) or torch_private.configured_pass() or []
        inductor = torch_private.inductor(mode, options)
        inductor.config[PASS_OPTION] = GemmPass(tunes, theirs if isinstance(theirs, list | tuple) else [theirs])
        compiled: Callable[..., Any] = inductor(graph, inputs)
        return compiled

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        torch_private.free_cuda_graphs()


backend = Backend()
