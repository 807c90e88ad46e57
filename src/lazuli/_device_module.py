"""`torch.lazuli`: the functions that PyTorch looks for in a device's module."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from _lazuli import _C, replicated_draws

Event = torch.Event
Stream = torch.Stream
memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
memory_reserved = torch.accelerator.memory_reserved
max_memory_reserved = torch.accelerator.max_memory_reserved
memory_stats = torch.accelerator.memory_stats
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
reset_accumulated_memory_stats = torch.accelerator.reset_accumulated_memory_stats
mem_get_info = torch.accelerator.get_memory_info
default_stream = current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
_initialized = True  # Only then does `checkpoint` save the state of the generator of DTensors.
# It exists once the device is registered.
default_generators: tuple[torch.Generator, ...] = ()


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """Those of CUDA's that have a meaning here. The device shares the host's memory."""

    name: str
    total_memory: int
    multi_processor_count: int
    L2_cache_size: int
    is_integrated: bool = True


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


def get_device_properties(device: Any = None) -> DeviceProperties:
    set_device(device)
    processor, _, cache_bytes = _C.host_processor()
    total_bytes = mem_get_info()[1]
    name = f"Lazuli on {processor}"
    return DeviceProperties(name, total_bytes, torch.get_num_threads(), cache_bytes)


def get_device_name(device: Any = None) -> str:
    return get_device_properties(device).name


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    set_device(device)
    yield


def stream(stream: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def synchronize(device: Any = None) -> None:
    torch.accelerator.synchronize()


def is_current_stream_capturing() -> bool:
    return _C.is_capturing()


def empty_cache() -> None:
    _C.forget_dead_storages()
    torch.accelerator.empty_cache()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


# The device draws from the CPU's generator, so that a seed gives eager's numbers.
def manual_seed(seed: int) -> None:
    if _C.is_capturing():
        raise RuntimeError("lazuli cannot capture manual_seed, which a replay would not call")
    torch.default_generator.manual_seed(seed)
    replicated_draws.set_state(None)


def seed() -> None:
    torch.default_generator.seed()


manual_seed_all = manual_seed
seed_all = seed


def initial_seed() -> int:
    return torch.default_generator.initial_seed()


def get_rng_state(device: Any = None) -> torch.Tensor:
    return replicated_draws.get_both_states()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    replicated_draws.set_both_states(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    (state,) = new_states
    set_rng_state(state)
