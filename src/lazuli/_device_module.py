"""`torch.lazuli`: the functions that PyTorch looks for in a device's module."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from _lazuli import _C
from _lazuli.xla import pjrt

Event = torch.Event
Stream = torch.Stream
memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
memory_reserved = torch.accelerator.memory_reserved
max_memory_reserved = torch.accelerator.max_memory_reserved
memory_stats = torch.accelerator.memory_stats
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index > 0:
        raise RuntimeError(f"there is only one lazuli device, lazuli:0; got {device}")


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    set_device(device)
    yield


def stream(stream: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def synchronize(device: Any = None) -> None:
    _C.sync()
    pjrt.wait()


def empty_cache() -> None:
    _C.forget_dead_storages()
    torch.accelerator.empty_cache()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_bf16_supported() -> bool:
    return True


# The device draws from the CPU's generator, so that a seed gives eager's numbers.
def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def initial_seed() -> int:
    return torch.default_generator.initial_seed()


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    torch.set_rng_state(new_state)
