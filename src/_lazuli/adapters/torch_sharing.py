"""PyTorch's ways to share a tensor's memory, which know a fixed list of devices."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from _lazuli.adapters.patching import Adapter, wrap
from _lazuli.versions import TORCH_RELEASES


def _is_ours(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.UntypedStorage) and value.device.type == "lazuli"


def _receive(storage: torch.UntypedStorage, current_device: Callable[[], int]) -> Any:
    """Unpickling `current_device` has registered the device, if this process had not."""
    return storage.to(device=torch.device("lazuli", current_device()))


def _adapt_multiprocessing(module: Any) -> None:
    """Each process has a device of its own, so a storage goes there as a copy."""
    share, current_device = module.reduce_storage, torch.get_device_module("lazuli").current_device

    def send(storage: torch.UntypedStorage) -> Any:
        return (_receive, (storage.cpu(), current_device)) if _is_ours(storage) else share(storage)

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
        ("sending device tensors", "torch.multiprocessing.reductions", _adapt_multiprocessing),
        ("DLPack on the device", "torch.utils.dlpack", _adapt_dlpack),
    )
]
