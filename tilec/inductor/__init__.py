"""tilec as a backend of `torch.compile`. Importing this imports PyTorch, and registers the name "tilec"."""

import torch

from tilec.errors import Error

if torch.__version__ < (2, 11):
    raise Error(f"tilec's backend for torch.compile needs PyTorch 2.11 or later, and this is {torch.__version__}")

from tilec import torch_private
from tilec.inductor import traced_launch
from tilec.inductor.dynamo_backend import backend
from tilec.inductor.reporting import report

__all__ = ["backend", "report"]

traced_launch.install()
if "tilec" not in torch.compiler.list_backends():  # Installed, the package is found through its entry point.
    torch_private.register_backend(backend, name="tilec")
