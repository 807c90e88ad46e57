"""PyTorch's ways to share a tensor's memory, which know a fixed list of devices."""

import functools
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from _lazuli import _C
from _lazuli.adapters.patching import Adapter, replace, wrap
from _lazuli.versions import TORCH_RELEASES

# The device's shared storages, by the CPU storage that holds each. One that comes back is the same.
_by_memory = weakref.WeakValueDictionary[int, torch.UntypedStorage]()


def _is_ours(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.UntypedStorage) and value.device.type == "lazuli"


def _move(storage: Any, memory: torch.UntypedStorage, strategy: str) -> None:
    _C.share(storage, memory)
    storage._sharing_strategy = strategy
    _by_memory[memory._cdata] = storage


def _share(storage: torch.UntypedStorage) -> Any:
    """The CPU storage in shared memory that holds its contents from now on."""
    if _C.shared_memory(storage) is None:
        memory = torch.UntypedStorage._new_shared(storage.nbytes())
        _move(storage, memory, torch.multiprocessing.get_sharing_strategy())
    return _C.shared_memory(storage)


def _adapt_storages(module: Any) -> None:
    move, is_shared = module.UntypedStorage.share_memory_, module.UntypedStorage.is_shared

    def share_memory_(storage: torch.UntypedStorage) -> Any:
        if _is_ours(storage):
            _share(storage)
        return move(storage)

    def is_shared_(storage: torch.UntypedStorage) -> bool:
        return _C.shared_memory(storage) is not None if _is_ours(storage) else is_shared(storage)

    replace(module.UntypedStorage, "share_memory_", functools.wraps(move)(share_memory_))
    replace(module.UntypedStorage, "is_shared", functools.wraps(is_shared)(is_shared_))


def _receive(memory: torch.UntypedStorage, strategy: str, current_device: Callable[[], int]) -> Any:
    """Unpickling `current_device` has registered the device, if this process had not."""
    storage = _by_memory.get(memory._cdata)
    if storage is None:
        storage = torch.UntypedStorage(memory.nbytes(), device=f"lazuli:{current_device()}")
        _move(storage, memory, strategy)
    return storage


def _adapt_multiprocessing(module: Any) -> None:
    reduce, current_device = module.reduce_storage, torch.get_device_module("lazuli").current_device

    def send(storage: Any) -> Any:
        if not _is_ours(storage):
            return reduce(storage)
        memory, strategy = _share(storage), storage._sharing_strategy
        # PyTorch would move the memory, which other processes may be using.
        if strategy != torch.multiprocessing.get_sharing_strategy():
            raise RuntimeError(
                f"this lazuli tensor was shared with the strategy {strategy!r}: send a clone, "
                "or call set_sharing_strategy earlier"
            )
        return _receive, (memory, strategy, current_device)

    ForkingPickler.register(torch.UntypedStorage, send)


def _dlpack_device(find: Any, tensor: torch.Tensor, /) -> Any:
    return (DLDeviceType.kDLExtDev, 0) if _is_ours(tensor) else find(tensor)


def _from_dlpack(convert: Any, ext_tensor: Any, *, device: Any = None, copy: Any = None) -> Any:
    """A capsule holds an address, and the device's addresses do not lead back to a storage."""
    if not _is_ours(ext_tensor):
        return convert(ext_tensor, device=device, copy=copy)
    ext_tensor.__dlpack__()  # It refuses what DLPack cannot describe.
    device = torch.device(device or ext_tensor.device)
    if copy is False and device.type != "lazuli":
        raise ValueError(f"cannot move a tensor from lazuli to {device} without copying")
    return ext_tensor.detach().to(device, copy=bool(copy))


def _adapt_dlpack(module: Any) -> None:
    wrap(torch.Tensor, "__dlpack_device__", _dlpack_device)
    wrap(module, "from_dlpack", _from_dlpack)


ADAPTERS = [
    Adapter(feature, module, TORCH_RELEASES, adapt)
    for feature, module, adapt in (
        ("share_memory_ on the device", "torch.storage", _adapt_storages),
        ("sending device tensors", "torch.multiprocessing.reductions", _adapt_multiprocessing),
        ("DLPack on the device", "torch.utils.dlpack", _adapt_dlpack),
    )
]
