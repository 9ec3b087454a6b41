"""Copies of a launch's tensors, which overlap and are aligned as the originals are."""

import copy
from collections.abc import Container, Mapping
from typing import Any

import torch


class Copies:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._storages: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        """Each one's name, its copy, and itself."""
        self.arguments = {name: self._copied(name, value) for name, value in arguments.items()}

    def restore(self) -> None:
        for original, own in self._storages.values():
            own.copy_(original)

    def forget_unchanged(self) -> None:
        """After a launch, so that `restore` copies only what launches write."""
        self._storages = {key: pair for key, pair in self._storages.items() if not torch.equal(*pair)}

    def spoil_unchanged(self, addresses: Container[int]) -> bool:
        """After a launch, changes the floats that it left as they were, in the copies at these addresses."""
        floats = [(own, old) for _, own, old in self.tensors if own.data_ptr() in addresses and own.is_floating_point()]
        stale = [(own, old) for own, old in floats if 0 not in own.stride() and torch.equal(_bits(own), _bits(old))]
        if stale:
            self.restore()
        for own, old in stale:  # From the original, since a tensor that is passed twice would be flipped back.
            flipped = -_widened(old)
            own.copy_(flipped.where(flipped.abs() > 0, 1))  # Zeros and NaNs would still compare as equal.
        return bool(stale)

    def _copied(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            items = [self._copied(name, item) for item in value]
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        if isinstance(getattr(value, "base", None), torch.Tensor):  # A descriptor, or `triton.reinterpret`.
            wrapper = copy.copy(value)
            wrapper.base = self._copied(name, value.base)
            return wrapper
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        if storage.data_ptr() not in self._storages:
            original = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
            self._storages[storage.data_ptr()] = original, original.clone()
        own = self._storages[storage.data_ptr()][1].untyped_storage()
        tensor = value.detach().new_empty(0).set_(own, value.storage_offset(), value.shape, value.stride())
        self.tensors.append((name, tensor, value))
        return tensor


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.itemsize > 4 else tensor.float()


def difference(found: torch.Tensor, expected: torch.Tensor, before: torch.Tensor) -> float:
    """Over the elements that changed: for floats the relative error in the 2-norm, else the share that differ."""
    bits = list(map(_bits, (found, expected, before)))
    if torch.equal(bits[0], bits[1]):
        return 0.0
    is_written = (bits[0] != bits[2]) | (bits[1] != bits[2])
    if not expected.dtype.is_floating_point:
        return float((bits[0] != bits[1]).sum() / is_written.sum())
    found, expected = _widened(found), _widened(expected)
    is_finite = found.isfinite() & expected.isfinite()
    if not (is_finite | (found == expected) | (found.isnan() & expected.isnan())).all():
        return 1.0
    found, expected = (each.where(is_finite & is_written, 0) for each in (found, expected))
    error, size = (torch.linalg.vector_norm(each, dtype=torch.float64) for each in (found - expected, expected))
    return float(error / size) if size else float(error > 0)
