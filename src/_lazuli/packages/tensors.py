"""Lets a loaded package take and return PyTorch's tensors."""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lazuli_runtime import TensorType


def _places_of(tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's layout, for NumPy to reason about. It must never be read."""
    size = tensor.element_size()
    # On a device, the addresses that matter are those within one storage.
    first = tensor.data_ptr() if tensor.is_cpu else 64 + int(tensor.storage_offset()) * size
    layout = {
        "data": (first, True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * size for step in tensor.stride()),
        "typestr": f"|V{size}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=layout))


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    offsets = sum(np.ix_(*(np.arange(size) * step for size, step in steps)))
    return np.unique(offsets).size < tensor.numel()


class TorchArrays:
    kind = torch.Tensor

    def dtype_name(self, array: Any) -> str:
        name = str(array.dtype).removeprefix("torch.")
        return name if array.layout == torch.strided else f"{array.layout} {name}"

    def on_host(self, array: Any) -> Any:
        plain = array.cpu().resolve_conj().resolve_neg()
        # A subclass may stand for other data than what it points to.
        if torch._C._dispatch_keys(plain).has(torch._C.DispatchKey.Python):
            raise TypeError(f"a package cannot read a {type(array).__name__}")
        return plain

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def strides(self, array: Any) -> Sequence[int] | None:
        return None if array.is_contiguous() else array.stride()

    def overlap(self, first: Any, second: Any) -> bool:
        are_near = (
            first.is_cpu and second.is_cpu
        ) or first.untyped_storage() is second.untyped_storage()
        if not (are_near and first.numel() and second.numel()):
            return False
        return np.shares_memory(_places_of(first), _places_of(second))

    def empty(self, like: TensorType) -> Any:
        return torch.empty(like.shape, dtype=getattr(torch, like.dtype), device="cpu")

    def check_writable(self, array: Any, name: str) -> None:
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"the model writes to {name}, which requires a gradient")
        # The runtime checks a tensor that it is given, but one from a device is a copy.
        if not array.is_cpu and not array.is_contiguous() and _overlaps_itself(array):
            raise ValueError(f"{name} is written, so its elements cannot overlap")

    def write_back(self, array: Any, written: Any) -> None:
        if array is written:
            torch.autograd.graph.increment_version(array)
        else:
            array.copy_(written)
