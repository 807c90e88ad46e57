"""What `torch.distributed.tensor` calls for a device mesh of the type "xla"."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from _lazuli.compat.spmd.marks import mark_sharding
from _lazuli.compat.spmd.mesh import Mesh, PartitionSpec
from _lazuli.compat.spmd.mode import use_spmd
from _lazuli.compat.spmd.placements import partition_spec
from _lazuli.compat.spmd.tensor import XLAShardedTensor

__all__ = [
    "convert_to_xla_mesh", "convert_to_xla_partition_spec", "xla_distribute_module",
    "xla_distribute_tensor",
]  # fmt: skip

_Hook = Callable[..., Any]


def convert_to_xla_mesh(dt_mesh: Any) -> Mesh:
    use_spmd()
    return Mesh(dt_mesh.mesh.flatten().tolist(), dt_mesh.mesh.shape, dt_mesh.mesh_dim_names)


def convert_to_xla_partition_spec(tensor: torch.Tensor, placements: Sequence[Any]) -> PartitionSpec:
    return partition_spec(tensor, placements, len(placements))


def xla_distribute_tensor(
    tensor: torch.Tensor, device_mesh: Any, placements: Sequence[Any] | None = None
) -> torch.Tensor:
    """A tensor on the device is sharded in place. The result is a leaf, as a `DTensor` is."""
    mesh = convert_to_xla_mesh(device_mesh)
    spec: PartitionSpec = (None,) * tensor.dim()
    if placements is not None:
        spec = partition_spec(tensor, placements, device_mesh.ndim)
    moved = tensor if tensor.is_meta else tensor.to("lazuli")
    mark_sharding(moved, mesh, spec)
    return XLAShardedTensor(moved, mesh.mesh_shape, spec, requires_grad=tensor.requires_grad)


def _with_mesh(function: _Hook, device_mesh: Any) -> _Hook:
    """An older form of the function does not take the module."""
    if len(inspect.signature(function).parameters) == 2:
        return lambda module, *values: function(values[-1], device_mesh)
    return lambda module, *values: function(module, values[-1], device_mesh)


def xla_distribute_module(
    module: torch.nn.Module,
    device_mesh: Any = None,
    partition_fn: _Hook | None = None,
    input_fn: _Hook | None = None,
    output_fn: _Hook | None = None,
) -> torch.nn.Module:
    use_spmd()
    if partition_fn is not None:
        for name, part in module.named_modules():
            partition_fn(name, part, device_mesh)
    if input_fn is not None:
        module.register_forward_pre_hook(_with_mesh(input_fn, device_mesh))
    if output_fn is not None:
        module.register_forward_hook(_with_mesh(output_fn, device_mesh))
    return module
