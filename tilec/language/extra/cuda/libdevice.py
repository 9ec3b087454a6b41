"""libdevice, under the other name by which kernels import it."""

from tilec.language.extra.libdevice import FUNCTIONS

globals().update(FUNCTIONS)
__all__ = sorted(FUNCTIONS)
