"""The device's process group: Gloo, on the memory that csrc/device/collectives.cpp hands it."""

from typing import Any

import torch

from _lazuli.adapters.patching import Adapter, amend
from _lazuli.versions import TORCH_RELEASES, register_gloo


def _serving_the_cpu(made: Any) -> Any:
    """A group with no back end named is given only the accelerator, but must serve the CPU too."""
    group, _store = made
    if getattr(group, "_device_types", None) == [torch.device("lazuli")]:
        gloo = group._get_backend(torch.device("lazuli"))
        group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
    return made


def _adapt(distributed: Any) -> None:
    if distributed.is_available() and distributed.is_gloo_available():
        amend(distributed.distributed_c10d, "_new_process_group_helper", _serving_the_cpu)
        served_by_gloo = distributed.Backend.backend_capability["gloo"]
        register_gloo("lazuli")  # The first name that is registered for a device is its default.
        # A program that asks for Gloo may find that a library has moved its model to the device.
        served_by_gloo.append("lazuli")


ADAPTERS = [Adapter("the device's process group", "torch.distributed", TORCH_RELEASES, _adapt)]
