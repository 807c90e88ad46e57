"""PyTorch/XLA's checkpoint planners. PyTorch's own already know sharded tensors."""

import copy
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

import lazuli
from _lazuli.compat.batches import rewritten
from _lazuli.compat.spmd.notation import is_split as _is_sharded_tensor
from _lazuli.compat.spmd.tensor import unwrap_sharded_tensor
from _lazuli.sharding.local import LocalShards

__all__ = [
    "SPMDLoadPlanner", "SPMDSavePlanner", "_CpuShards", "_is_sharded_tensor",
    "_sharded_cpu_state_dict", "prime_optimizer",
]  # fmt: skip


class _CpuShards:
    """A copy of this process's distinct shards, by their offsets."""

    def __init__(self, tensor: torch.Tensor) -> None:
        shards = LocalShards(tensor).readable()
        holders = {torch.Size(x.start for x in at): n for n, at in shards.indices.items()}
        parts = {offsets: shards.read(device) for offsets, device in holders.items()}
        self.parts = {offsets: part for offsets, part in parts.items() if part.numel() > 0}
        self._shape, self._properties = tensor.shape, TensorProperties(tensor.dtype)

    def __create_write_items__(self, fqn: str, _: Any) -> list[WriteItem]:
        chunks = [ChunkStorageMetadata(at, part.shape) for at, part in self.parts.items()]
        return [
            WriteItem(
                index=MetadataIndex(fqn, chunk.offsets, number),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, self._properties, self._shape),
            )
            for number, chunk in enumerate(chunks)
        ]


def _copied(tensor: torch.Tensor) -> Any:
    tensor = unwrap_sharded_tensor(tensor)
    if LocalShards.exist_for(tensor) and _is_sharded_tensor(tensor):
        return _CpuShards(tensor)
    return tensor.detach().to("cpu", copy=True)


def _sharded_cpu_state_dict(state_dict: dict[str, Any]) -> Any:
    """A snapshot, which later steps do not change."""
    lazuli.sync()
    copies: dict[int, Any] = {}

    def keep(tensor: torch.Tensor) -> Any:
        made = _copied(tensor)
        return copies.setdefault(id(made), made)

    return copy.deepcopy(rewritten(state_dict, torch.is_tensor, keep), copies)


def _has_shards(value: Any) -> bool:
    return isinstance(value, _CpuShards) or _is_sharded_tensor(value)


class _ByKind:
    state_dict: dict[str, Any]

    @property
    def sharded_state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self.state_dict.items() if _has_shards(value)}

    @property
    def unsharded_state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self.state_dict.items() if not _has_shards(value)}


class SPMDSavePlanner(DefaultSavePlanner, _ByKind):
    def lookup_object(self, index: MetadataIndex) -> Any:
        if isinstance(value := self.state_dict.get(index.fqn), _CpuShards):
            return value.parts[torch.Size(index.offset or ())]
        return super().lookup_object(index)


class SPMDLoadPlanner(DefaultLoadPlanner, _ByKind):
    pass


def prime_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Takes a step with gradients of zero, so that there is state to load into."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    return optimizer
