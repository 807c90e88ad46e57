"""`torch_xla.runtime`."""

import os
from typing import Any

from _lazuli.compat import ranks
from _lazuli.compat.ranks import global_ordinal as process_index
from _lazuli.compat.ranks import local_process_count
from _lazuli.compat.ranks import local_replica_index as local_ordinal
from _lazuli.compat.ranks import replica_count as world_size
from _lazuli.compat.ranks import replica_index as global_ordinal
from _lazuli.compat.ranks import world_size as process_count
from _lazuli.compat.spmd.mode import is_spmd, use_spmd
from _lazuli.settings import Config
from _lazuli.xla import cluster, pjrt

__all__ = [
    "addressable_device_count", "addressable_runtime_device_count", "device_type",
    "global_device_count", "global_ordinal", "global_runtime_device_attributes",
    "global_runtime_device_count", "initialize_cache", "is_bf16_supported", "is_spmd",
    "local_device_count", "local_ordinal", "local_process_count", "process_count", "process_index",
    "use_spmd", "world_size",
]  # fmt: skip

# Each replica has one device. The "runtime devices" are XLA's, over which tensors are sharded.
global_device_count = world_size
local_device_count = local_process_count


def addressable_device_count() -> int:
    return 1


def _mesh_devices() -> list[Any]:
    use_spmd()  # The script may have set the variable after its imports.
    return cluster.devices()


def addressable_runtime_device_count() -> int:
    """Scripts also ask before `use_spmd`. That must not start XLA, or join the processes."""
    if is_spmd():
        return sum(each.process_index == pjrt.device().process_index for each in _mesh_devices())
    if ranks.meeting_file is not None:
        return 1
    if Config().backend == "xla" and process_count() == 1:
        return int(pjrt.jax().local_device_count())
    return pjrt._whole_number("CPU_NUM_DEVICES", 1) or 1


def global_runtime_device_count() -> int:
    if is_spmd():
        return len(_mesh_devices())
    return process_count() * addressable_runtime_device_count()


def global_runtime_device_attributes() -> list[dict[str, Any]]:
    if not is_spmd():
        raise RuntimeError("call torch_xla.runtime.use_spmd() before asking for XLA's devices")
    known = "coords", "core_on_chip", "device_kind", "process_index", "slice_index"
    return [
        {name: getattr(device, name) for name in known if hasattr(device, name)}
        | {"name": f"{device_type()}:{number}"}
        for number, device in enumerate(_mesh_devices())
    ]


def is_bf16_supported() -> bool:
    return True


def device_type() -> str:
    platform = pjrt.device().platform if Config().backend == "xla" else "cpu"
    return "CUDA" if platform == "gpu" else platform.upper()


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    Config().cache_dir = os.fspath(path)
    Config().cache_read_only = readonly
