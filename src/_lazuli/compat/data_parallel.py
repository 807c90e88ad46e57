"""`torch_xla.distributed.data_parallel`, for the one device of a process."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from _lazuli.compat.parallel_loader import MpDeviceLoader
from _lazuli.compat.unsupported import refusal
from _lazuli.compat.xla_model import get_xla_supported_devices

__all__ = ["Context", "DataParallel"]


class Context:
    """What a loop keeps from one epoch to the next, such as its optimizer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def getattr_or(self, name: str, defval: Any) -> Any:
        if getattr(self, name, None) is None:
            setattr(self, name, defval() if callable(defval) else defval)
        return getattr(self, name)


class DataParallel:
    def __init__(
        self, network: Any, device_ids: Sequence[Any] | None = None, **loading: Any
    ) -> None:
        ids = get_xla_supported_devices() if device_ids is None else device_ids
        if len(ids) != 1:
            raise NotImplementedError(refusal(f"DataParallel on {len(ids)} devices"))
        model = copy.deepcopy(network) if isinstance(network, torch.nn.Module) else network()
        device = torch.empty(0, device=ids[0]).device
        self.devices, self.models = [str(device)], [model.to(device)]
        self._context, self._loading = Context(device), loading

    def __call__(
        self, loop_fn: Callable[..., Any], loader: Any, batchdim: int = 0, **kwargs: Any
    ) -> list[Any]:
        device = self._context.device
        batches = iter(MpDeviceLoader(loader, device, **self._loading))
        return [loop_fn(self.models[0], batches, device, self._context, **kwargs)]
