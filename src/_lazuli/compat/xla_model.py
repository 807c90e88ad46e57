"""`torch_xla.core.xla_model`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import torch

import lazuli
from _lazuli.compat import device_name, ranks
from _lazuli.compat.collectives import (
    _fetch_gradients,
    all_gather,
    all_reduce,
    broadcast_master_param,
    collective_broadcast,
    mesh_reduce,
    reduce_gradients,
    rendezvous,
)
from _lazuli.compat.progress import RateTracker
from _lazuli.compat.ranks import local_replica_index as get_local_ordinal
from _lazuli.compat.ranks import replica_count as xrt_world_size
from _lazuli.compat.ranks import replica_index as get_ordinal
from _lazuli.compat.runtime import device_type, is_spmd
from _lazuli.compat.steps import add_step_closure, mark_step, wait_device_ops
from _lazuli.compat.transfers import (
    ToXlaTensorArena,
    _maybe_convert_to_cpu,
    send_cpu_data_to_device,
)
from _lazuli.compat.unsupported import refusal

__all__ = [
    "REDUCE_AND", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_MUL", "REDUCE_OR", "REDUCE_SUM",
    "RateTracker", "ToXlaTensorArena", "_fetch_gradients", "_maybe_convert_to_cpu",
    "add_step_closure", "all_gather", "all_reduce", "broadcast_master_param",
    "collective_broadcast", "do_on_ordinals", "fork_rng", "get_local_ordinal", "get_memory_info",
    "get_ordinal", "get_rng_state", "get_stablehlo", "get_xla_supported_devices",
    "is_master_ordinal", "is_xla_tensor", "mark_step", "master_print", "mesh_reduce",
    "optimizer_step", "reduce_gradients", "rendezvous", "save", "send_cpu_data_to_device",
    "set_replication", "set_rng_state", "unlazy", "wait_device_ops", "xla_device", "xla_device_hw",
    "xla_real_devices", "xla_replication_devices", "xrt_world_size",
]  # fmt: skip

REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR = "sum", "mul", "and", "or"
REDUCE_MIN, REDUCE_MAX = "min", "max"


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    if n:
        raise IndexError(f"a process has one lazuli device, so there is no device {n}")
    return torch.device("lazuli", 0)


def xla_device_hw(device: Any) -> str:
    return device_type()


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    """By the name that a tensor's `device` has, so that the two compare equal."""
    return [str(xla_device())]


def xla_real_devices(devices: Sequence[Any] | None = None) -> list[str]:
    for device in devices or ():
        if torch.device(device).type not in ("xla", "lazuli"):
            raise ValueError(f"{device} is not an XLA device")
        xla_device(torch.device(device).index)
    return [f"{device_type()}:{get_ordinal()}"] * len(devices or get_xla_supported_devices())


def xla_replication_devices(local_devices: Sequence[Any]) -> list[str]:
    xla_real_devices(local_devices)  # For its errors.
    return [f"{device_type()}:{ordinal}" for ordinal in range(xrt_world_size())]


def set_replication(device: Any, devices: Sequence[Any]) -> None:
    """The replicas are always the processes, so there is only a request to check."""
    if len(xla_real_devices(devices)) > 1:
        raise NotImplementedError(refusal("replication over several devices of a process"))


def get_memory_info(device: Any = None) -> dict[str, int]:
    return {
        "bytes_used": torch.accelerator.memory_allocated(),
        "peak_bytes_used": torch.accelerator.max_memory_allocated(),
        "bytes_limit": torch.accelerator.get_memory_info()[1],
    }


def unlazy(tensors: Sequence[torch.Tensor]) -> None:
    """All pending work runs, not only theirs. Step closures go on waiting."""
    lazuli.sync()
    wait_device_ops()


def get_stablehlo(tensors: Sequence[torch.Tensor] | None = None) -> str:
    return lazuli.ir(*tensors or (), format="stablehlo")


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "lazuli"


def is_master_ordinal(local: bool = True) -> bool:
    return (get_local_ordinal() if local else get_ordinal()) == 0


def master_print(
    *args: Any, fd: IO[str] | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def do_on_ordinals(
    target: Callable[..., Any], data: Any = (), ordinals: Sequence[int] = (0,)
) -> Any:
    result = target(*_maybe_convert_to_cpu(data)) if get_ordinal() in ordinals else None
    rendezvous("do_on_ordinals")
    return result


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: ranks.Groups = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        mark_step()
    return loss


def save(
    data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False
) -> None:
    if is_spmd():
        data = _maybe_convert_to_cpu(data)  # Every process takes part in gathering the shards.
    if not master_only or (ranks.global_ordinal() if global_master else ranks.local_ordinal()) == 0:
        device_name.save_as_cpu_tensors(data, file_or_path)


def set_rng_state(seed: int, device: Any = None) -> None:
    torch.default_generator.manual_seed(seed)


def get_rng_state(device: Any = None) -> int:
    """A seed has to stand for the whole state, so a generator that has moved on is seeded anew."""
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    if not torch.equal(fresh.get_state(), torch.get_rng_state()):
        set_rng_state(int(torch.randint(2**32, (), device="cpu")))
    return torch.initial_seed()


@contextlib.contextmanager
def fork_rng(device: Any = None, enabled: bool = True) -> Iterator[None]:
    with torch.random.fork_rng([0], enabled, device_type="lazuli"):
        yield
