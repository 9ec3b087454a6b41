"""An array that kernels take as another element type."""

from typing import Any

from tilec.dtypes import DType
from tilec.errors import LaunchError
from tilec.runtime.arrays.readers import element_type, reader_for


class TensorWrapper:
    """Has the attributes of `base`, but for `dtype`."""

    def __init__(self, base: Any, dtype: DType) -> None:
        self.base, self.dtype = base, dtype

    def data_ptr(self) -> int:
        reader = reader_for(self.base)
        assert reader
        return reader(self.base).address

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base":  # The exchange protocols would give the base's type.
            raise AttributeError(name)
        return getattr(self.base, name)


def reinterpret(tensor: Any, dtype: Any) -> TensorWrapper:
    """The same memory, which a kernel sees as an array of `dtype`."""
    if reader_for(tensor) is None:
        raise LaunchError(f"reinterpret takes an array, not a {type(tensor).__name__}")
    try:
        return TensorWrapper(tensor.base if isinstance(tensor, TensorWrapper) else tensor, element_type(dtype))
    except (TypeError, ValueError) as error:
        raise LaunchError(f"cannot reinterpret an array: {error}") from None
