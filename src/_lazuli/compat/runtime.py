"""`torch_xla.runtime`."""

import os

from _lazuli.compat.ranks import global_ordinal, local_ordinal, local_process_count, world_size
from _lazuli.settings import Config
from _lazuli.xla import pjrt

__all__ = [
    "addressable_device_count", "addressable_runtime_device_count", "device_type",
    "global_device_count", "global_ordinal", "global_runtime_device_count", "initialize_cache",
    "is_bf16_supported", "is_spmd", "local_device_count", "local_ordinal", "local_process_count",
    "process_count", "process_index", "world_size",
]  # fmt: skip

# Each process has one device.
process_index = global_ordinal
process_count = global_device_count = global_runtime_device_count = world_size
local_device_count = local_process_count


def addressable_device_count() -> int:
    return 1


addressable_runtime_device_count = addressable_device_count


def is_bf16_supported() -> bool:
    return True


def is_spmd() -> bool:
    return False


def device_type() -> str:
    platform = pjrt.device().platform if Config().backend == "xla" else "cpu"
    return "CUDA" if platform == "gpu" else platform.upper()


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    Config().cache_dir = os.fspath(path)
    Config().cache_read_only = readonly
