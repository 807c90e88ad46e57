"""Between DTensor's placements, one for each axis, and a partition spec."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from _lazuli.compat.spmd.mesh import PartitionSpec
from _lazuli.compat.unsupported import refusal


def partition_spec(tensor: torch.Tensor, placements: Sequence[Any], axes: int) -> PartitionSpec:
    from torch.distributed.tensor import Replicate, Shard

    if len(placements) != axes:
        raise ValueError(f"a mesh of {axes} axes needs as many placements, not {placements}")
    dims: list[list[int]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(placements):
        if type(placement) is Shard:
            tensor.size(placement.dim)  # For its error.
            dims[placement.dim].append(axis)
        elif not isinstance(placement, Replicate):
            raise NotImplementedError(refusal(f"the placement {placement!r}"))
    return tuple(dim[0] if len(dim) == 1 else tuple(dim) or None for dim in dims)


def described(tensor: torch.Tensor, mesh_shape: tuple[int, ...], spec: PartitionSpec) -> Any:
    """A `DTensorSpec`, from a spec with the numbers of axes."""
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in spec]
    split = {axis: Shard(dim) for dim, entry in enumerate(entries) for axis in entry}
    return DTensorSpec(
        DeviceMesh("xla", torch.arange(math.prod(mesh_shape), device="cpu").view(mesh_shape)),
        tuple(split.get(axis, Replicate()) for axis in range(len(mesh_shape))),
        TensorMeta(tensor.shape, tensor.stride(), tensor.dtype),
    )
