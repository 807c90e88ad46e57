"""`mark_sharding` and its kin, over `lazuli.shard`."""

import ast

import torch

import lazuli
from _lazuli.compat.spmd.mesh import Mesh, OpSharding, PartitionSpec
from _lazuli.compat.spmd.mode import require_spmd
from _lazuli.compat.spmd.notation import CLEARED, tiling_of
from _lazuli.compat.spmd.tensor import unwrap_sharded_tensor, wrap_as_sharded_tensor

__all__ = [
    "MarkShardingFunction", "annotate_custom_sharding", "clear_sharding", "mark_sharding",
    "mark_sharding_with_gradients",
]  # fmt: skip


def _checked(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> OpSharding:
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(t).__name__}")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a Mesh of torch_xla, not {type(mesh).__name__}")
    sharding = mesh.get_op_sharding(partition_spec)
    if len(partition_spec) != t.dim():
        raise ValueError(
            f"the spec {partition_spec} needs an entry for each of the {t.dim()} dimensions"
        )
    return sharding


def mark(t: torch.Tensor, sharding: OpSharding) -> torch.Tensor:
    """A parameter's gradient follows it. That of an activation is left to XLA."""
    if not torch.compiler.is_compiling():
        require_spmd()
    t = unwrap_sharded_tensor(t)
    return lazuli.shard(t, sharding.mesh, sharding.spec, gradients=t.is_leaf)


def mark_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> torch.Tensor:
    sharding = _checked(t, mesh, partition_spec)
    marked = mark(t, sharding)
    if torch.compiler.is_compiling():
        return marked
    return wrap_as_sharded_tensor(t, mesh.mesh_shape, sharding.spec)


# A tensor that has a sharding can be given another.
annotate_custom_sharding = mark_sharding


def mark_sharding_with_gradients(
    t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec
) -> torch.Tensor:
    sharding = _checked(t, mesh, partition_spec)
    if not torch.compiler.is_compiling():
        require_spmd()
    return lazuli.shard(unwrap_sharded_tensor(t).clone(), sharding.mesh, sharding.spec)


class MarkShardingFunction:
    apply = staticmethod(mark_sharding_with_gradients)


def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    """Every device gets the whole. It keeps its storage, which its views share."""
    t = unwrap_sharded_tensor(t)
    if (tiling := tiling_of(t)) is not None:
        mark(t, OpSharding(lazuli.Mesh(-1, CLEARED, devices=tiling.grid.devices), ()))
    return t


def op_sharding_of(t: torch.Tensor) -> OpSharding | None:
    found = tiling_of(t) and lazuli.sharding(t)
    return OpSharding(found.mesh, found.spec) if found else None


def _mark_by_texts(
    t: torch.Tensor, devices: list[int], shape: list[int], names: str, spec: str
) -> torch.Tensor:
    if t.device.type != "lazuli":
        return t
    mesh = Mesh(devices, shape, ast.literal_eval(names))
    return mark(t, _checked(t, mesh, ast.literal_eval(spec)))


_library = torch.library.Library("xla", "FRAGMENT")
_library.define(
    "dynamo_mark_sharding(Tensor input, int[] device_ids, int[] mesh_shape, str axis_names, "
    "str partition_spec) -> Tensor"
)
_library.impl("dynamo_mark_sharding", _mark_by_texts, "CompositeImplicitAutograd")
torch.fx.node.has_side_effect(torch.ops.xla.dynamo_mark_sharding)
