"""safetensors.

Its reader knows a fixed list of devices, so a file is read on the CPU and its tensors are moved.
peft, Accelerate and Transformers load through it.
"""

import abc
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from _lazuli.adapters.patching import Adapter, replace


def _is_ours(device: Any) -> bool:
    """A number names a device of the accelerator, as it does for PyTorch."""
    return str(device) in ("lazuli", "lazuli:0", "0")


def _moved(tensors: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("lazuli"), tensors)


class _Moving:
    """An open file, or a slice of it, whose tensors come out on the device."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __getattr__(self, name: str) -> Any:
        if not callable(method := getattr(self._reader, name)):
            return method
        finish = _Moving if name == "get_slice" else _moved
        return lambda *args, **kwargs: finish(method(*args, **kwargs))

    def __getitem__(self, index: Any) -> Any:
        return _moved(self._reader[index])

    def __enter__(self) -> "_Moving":
        self._reader.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._reader.__exit__(*failure)


def _adapt(safetensors: Any) -> None:
    original = safetensors.safe_open

    # It stays a class, for the sake of `isinstance` and of annotations.
    class safe_open(metaclass=abc.ABCMeta):  # noqa: B024
        __doc__ = original.__doc__

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if _is_ours(kwargs.get("device")):
                return _Moving(original(*args, **kwargs | {"device": "cpu"}))
            if len(args) > 2 and _is_ours(args[2]):
                return _Moving(original(*args[:2], "cpu", *args[3:], **kwargs))
            return original(*args, **kwargs)

    safe_open.register(original)
    safe_open.register(_Moving)
    replace(safetensors, "safe_open", safe_open)


ADAPTERS = [Adapter("reading safetensors onto the device", "safetensors", ">=0.4.3", _adapt)]
