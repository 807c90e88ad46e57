"""The device's process group: Gloo, on the memory that csrc/device/collectives.cpp hands it."""

from typing import Any

import torch

_distributed: Any = torch.distributed


def _create(options: Any, gloo_options: Any) -> Any:
    gloo = _distributed.distributed_c10d._create_gloo_process_group(options, gloo_options)
    # A group with no back end named is given only the accelerator, but must keep serving the CPU.
    group, cpu = options.process_group, torch.device("cpu")
    if cpu not in group._device_types:
        group._register_backend(cpu, group.BackendType.GLOO, gloo)
    return gloo


def register(name: str) -> None:
    """Makes `init_process_group(name)` serve CPU and device tensors."""
    _distributed.Backend.register_backend(
        name,
        _create,
        extended_api=True,
        devices=["cpu", "lazuli"],
        _backend_type=_distributed.ProcessGroup.BackendType.GLOO,
    )


def register_default() -> None:
    """The first name that is registered for a device is its default."""
    if _distributed.is_available() and _distributed.is_gloo_available():
        register("lazuli")
        # A program that asks for Gloo may find that a library has moved its model to the device.
        _distributed.Backend.backend_capability["gloo"].append("lazuli")
