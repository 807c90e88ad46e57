"""`ShardingSpec`, which says how batches are sharded as they go to the device."""

import dataclasses

import torch

import lazuli
from _lazuli.compat.spmd.marks import mark, mark_sharding
from _lazuli.compat.spmd.mesh import Mesh, PartitionSpec
from _lazuli.compat.spmd.mode import require_spmd

__all__ = ["ShardingSpec"]


@dataclasses.dataclass
class ShardingSpec:
    """With `minibatch`, each process gives its own part of the batch."""

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False

    def __post_init__(self) -> None:
        self._sharding = self.mesh.get_op_sharding(self.partition_spec)

    def can_apply(self, t: torch.Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def apply(self, t: torch.Tensor) -> None:
        mark_sharding(t, self.mesh, self.partition_spec)

    def xla_spec(self, t: torch.Tensor) -> "ShardingSpec | None":
        return self if self.can_apply(t) else None

    def _send(self, t: torch.Tensor) -> torch.Tensor:
        require_spmd()
        if self.minibatch:
            return lazuli.from_local(t, *self._sharding)
        return mark(t.detach().to("lazuli"), self._sharding)
