"""This process's shards as PyTorch/XLA has them: on the CPU, with their padding."""

import dataclasses
from collections.abc import Sequence
from types import EllipsisType

import torch

import lazuli
from _lazuli.compat.runtime import device_type
from _lazuli.compat.spmd.mesh import OpSharding
from _lazuli.compat.spmd.mode import require_spmd
from _lazuli.compat.spmd.notation import is_split
from _lazuli.sharding.description import Sharding
from _lazuli.sharding.local import LocalShards

__all__ = ["XLAShard"]


def _corner(index: Sequence[slice]) -> tuple[slice, ...]:
    return tuple(slice(part.stop - part.start) for part in index)


@dataclasses.dataclass
class XLAShard:
    data: torch.Tensor
    indices: list[slice] | EllipsisType
    shard_device: str
    replica_id: int

    @property
    def unpadded_data(self) -> torch.Tensor:
        return self.data[... if self.indices is ... else _corner(self.indices)]

    @unpadded_data.setter
    def unpadded_data(self, value: torch.Tensor) -> None:
        self.unpadded_data[...] = value


def local_shards(tensor: torch.Tensor) -> list[XLAShard]:
    shards = LocalShards(tensor).readable()
    tiles, split = shards.sharding._tiling.tiles(), is_split(tensor)
    replicas = {device: at % tiles.shape[-1] for at, device in enumerate(tiles.ravel().tolist())}
    made = []
    for device, index in shards.indices.items():
        data = torch.zeros(shards.sharding.shard_shape, dtype=tensor.dtype, device="cpu")
        data[_corner(index)] = shards.read(device)
        indices = [slice(part.start, part.stop, 1) for part in index] if split else ...
        replica = replicas[device] if split else device
        made.append(XLAShard(data, indices, f"{device_type()}:{device}", replica))
    return made


def _write(target: LocalShards, parts: Sequence[torch.Tensor]) -> None:
    """`parts` are in the order of the devices."""
    if len(parts) != len(target.indices):
        raise RuntimeError(f"this process has {len(target.indices)} shards, not {len(parts)}")
    for part in parts:
        if part.shape != target.sharding.shard_shape:
            raise RuntimeError(
                f"a tensor of shape {target.sharding.shape} has shards of shape "
                f"{target.sharding.shard_shape}, not {tuple(part.shape)}"
            )
    by_device = dict(zip(target.indices, parts, strict=True))
    target.write(lambda device: by_device[device][_corner(target.indices[device])])


def load_local_shards(tensor: torch.Tensor, shards: Sequence[XLAShard]) -> None:
    target = LocalShards(tensor)
    if not is_split(tensor):
        raise RuntimeError("a replicated tensor has no shards to load: use copy_")
    wanted = [f"{device_type()}:{device}" for device in target.indices]
    given = [shard.shard_device for shard in shards]
    if sorted(given) != sorted(wanted):
        raise RuntimeError(f"expected a shard for each of {wanted}, not for {given}")
    _write(target, [shards[given.index(device)].data for device in wanted])


def from_cpu_shards(
    shards: Sequence[torch.Tensor], sharding: OpSharding, global_shape: Sequence[int] | None = None
) -> torch.Tensor:
    require_spmd()
    if not shards:
        raise RuntimeError("expected a shard for each device of this process, but got none")
    mesh, first = sharding.mesh, shards[0]
    spec = sharding.spec if any(entry is not None for entry in sharding.spec) else ()
    if global_shape is None:
        parts = Sharding(mesh, spec, first.shape)._tiling.parts
        global_shape = [size * count for size, count in zip(first.shape, parts, strict=True)]
    if len(global_shape) != first.dim():
        raise RuntimeError(f"shards of shape {first.shape} make no tensor of shape {global_shape}")
    whole = torch.empty(tuple(global_shape), dtype=first.dtype, device="lazuli")
    _write(LocalShards(lazuli.shard(whole, mesh, spec)), shards)
    return whole
