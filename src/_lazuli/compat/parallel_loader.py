"""`torch_xla.distributed.parallel_loader`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from _lazuli.compat.batches import moved_to
from _lazuli.compat.steps import mark_step
from _lazuli.compat.transfers import send_cpu_data_to_device

__all__ = ["MpDeviceLoader", "ParallelLoader"]


class MpDeviceLoader:
    """Moves batches to the device, and ends a step between them. Nothing needs prefetching."""

    def __init__(
        self,
        loader: Any,
        device: Any,
        batches_per_execution: int = 1,
        *,
        input_sharding: Any = None,
        **prefetching: Any,
    ) -> None:
        self._sharding = input_sharding
        self._loader, self._device, self._period = loader, device, batches_per_execution

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "_PerDeviceLoader":
        return _PerDeviceLoader(self)

    def _sharded(self, batch: Any, sharding: Any) -> Any:
        if sharding is None:
            return batch
        if not isinstance(sharding, Mapping):
            return send_cpu_data_to_device([batch], self._device, sharding)[0]
        if not isinstance(batch, Mapping):
            raise ValueError(f"input_sharding is a dict, but a batch is a {type(batch).__name__}")
        if missing := [key for key in batch if key not in sharding]:
            raise KeyError(f"input_sharding has no entry for {missing}")
        return {key: self._sharded(value, sharding[key]) for key, value in batch.items()}

    def _batches(self) -> Iterator[Any]:
        for position, batch in enumerate(self._loader):
            if position % self._period == 0:
                mark_step()
            yield moved_to(self._device, self._sharded(batch, self._sharding))
        mark_step()


class _PerDeviceLoader:
    """An iterator. A loop over one that has run out starts the loader again."""

    def __init__(self, loader: MpDeviceLoader) -> None:
        self._loader, self._batches, self._ended = loader, loader._batches(), False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._ended:
            self._batches, self._ended = self._loader._batches(), False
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
        return iter(MpDeviceLoader(self._loader, device, **self._options))

    def close(self) -> None:
        """There is no thread to stop."""
