"""`torch_xla.distributed.parallel_loader`."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from _lazuli.compat.finder import refusal
from _lazuli.compat.steps import mark_step

__all__ = ["MpDeviceLoader", "ParallelLoader"]


def _moved(batch: Any, device: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return type(batch)({key: _moved(value, device) for key, value in batch.items()})  # type: ignore[call-arg]
    if isinstance(batch, list | tuple):
        items = [_moved(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            # The class may be frozen.
            object.__setattr__(batch, field.name, _moved(getattr(batch, field.name), device))
    return batch


class MpDeviceLoader:
    """Moves batches to the device, and ends a step between them. Nothing needs prefetching."""

    def __init__(
        self, loader: Any, device: Any, batches_per_execution: int = 1, **prefetching: Any
    ) -> None:
        if prefetching.get("input_sharding") is not None:
            raise NotImplementedError(refusal("input_sharding (SPMD)"))
        self._loader, self._device, self._period = loader, device, batches_per_execution

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for position, batch in enumerate(self._loader):
            if position % self._period == 0:
                mark_step()
            yield _moved(batch, self._device)
        mark_step()


class _PerDeviceLoader:
    """An iterator. A loop over one that has run out starts the loader again."""

    def __init__(self, loader: MpDeviceLoader) -> None:
        self._loader, self._batches, self._ended = loader, iter(loader), False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._ended:
            self._batches, self._ended = iter(self._loader), False
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._ended = True
            raise

    next = __next__


class ParallelLoader:
    def __init__(self, loader: Any, devices: Sequence[Any], **options: Any) -> None:
        self._loader, self._options = loader, options

    def per_device_loader(self, device: Any) -> _PerDeviceLoader:
        return _PerDeviceLoader(MpDeviceLoader(self._loader, device, **self._options))

    def close(self) -> None:
        """There is no thread to stop."""
