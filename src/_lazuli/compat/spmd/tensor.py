"""`XLAShardedTensor`, which `mark_sharding` returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import get_default_nowrap_functions

import lazuli
from _lazuli import _C
from _lazuli.compat.spmd import notation, placements, shards
from _lazuli.compat.spmd.mesh import Mesh, PartitionSpec
from _lazuli.sharding.tensors import is_ours

__all__ = ["XLAShardedTensor", "unwrap_sharded_tensor", "wrap_as_sharded_tensor", "wrap_if_sharded"]

_plainly = torch._C.DisableTorchFunctionSubclass


def _facts(tensor: torch.Tensor) -> tuple[Any, ...]:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return tensor.requires_grad, tensor.untyped_storage()._cdata, layout


class XLAShardedTensor(torch.Tensor):
    """A view of a tensor, so gradients pass through it. Results on the device have its class."""

    mesh_shape: tuple[int, ...] | None = None
    partition_spec: PartitionSpec | None = None
    _source: torch.Tensor | None = None
    _cached_spec: Any = None

    def __new__(
        cls,
        elem: torch.Tensor,
        mesh_shape: tuple[int, ...] | None = None,
        partition_spec: PartitionSpec | None = None,
        requires_grad: bool = False,
    ) -> "XLAShardedTensor":
        source = unwrap_sharded_tensor(elem)
        with _plainly(), torch.enable_grad():
            made = (source.detach() if requires_grad else source).as_subclass(cls)
            if requires_grad:
                made.requires_grad_()
        made._source, made.mesh_shape, made.partition_spec = source, mesh_shape, partition_spec
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented
        with _plainly():
            result = func(*args, **(kwargs or {}))
            if torch.compiler.is_compiling() or not isinstance(result, torch.Tensor):
                return result
            # A view in the place of a leaf or of an argument would change what autograd does.
            is_own = result.is_leaf and result.requires_grad
            if is_own or func in get_default_nowrap_functions() or (args and result is args[0]):
                return result
            return result.as_subclass(cls) if is_ours(result) else result

    @property
    def global_tensor(self) -> torch.Tensor:
        """The tensor that was marked, unless this one has since parted from it."""
        with _plainly(), torch.enable_grad():
            source = self._source
            if source is None or _facts(source) != _facts(self):
                return self.as_subclass(torch.Tensor)
            return source

    @property
    def local_shards(self) -> list[shards.XLAShard]:
        return shards.local_shards(self.global_tensor)

    def load_local_shards_(self, parts: Sequence[shards.XLAShard]) -> None:
        shards.load_local_shards(self.global_tensor, parts)

    @property
    def sharding_spec(self) -> str:
        return notation.sharding_spec(self.global_tensor)

    @property
    def sharding_type(self) -> notation.ShardingType | None:
        return notation.sharding_type(self.global_tensor)

    @property
    def _spec(self) -> Any:
        if self.mesh_shape is None or self.partition_spec is None:
            raise ValueError("only a tensor that has been marked has placements, not its results")
        if self._cached_spec is None:
            self._cached_spec = placements.described(self, self.mesh_shape, self.partition_spec)
        return self._cached_spec

    @property
    def placements(self) -> Any:
        return self._spec.placements

    def invalidate_spec_cache(self) -> None:
        self._cached_spec = None

    def redistribute(self, device_mesh: Mesh, placements: Any, *, async_op: bool = False) -> Any:
        """A new tensor, as `DTensor` gives."""
        return _redistributed(self.global_tensor, device_mesh, placements)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"XLAShardedTensor({self.global_tensor!r})"

    def __format__(self, format_spec: str) -> str:
        return format(self.global_tensor, format_spec) if self.dim() == 0 else repr(self)

    def __deepcopy__(self, memo: Any) -> Any:
        plain = self.global_tensor.detach()
        _C.shard_like(copy := plain.clone(), plain)
        made = XLAShardedTensor(copy, requires_grad=self.requires_grad)
        vars(made).update(vars(self), _source=copy)
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.global_tensor.detach().requires_grad_(self.requires_grad)
        return plain.__reduce_ex__(protocol)


def _redistributed(tensor: torch.Tensor, mesh: Mesh, wanted: Any) -> XLAShardedTensor:
    spec = placements.partition_spec(tensor, wanted, len(mesh.mesh_shape))
    copy = lazuli.shard(tensor.clone(), *mesh.get_op_sharding(spec))
    return XLAShardedTensor(copy, mesh.mesh_shape, spec)


def unwrap_sharded_tensor(t: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling() or not isinstance(t, XLAShardedTensor):
        return t
    return t.global_tensor


def wrap_as_sharded_tensor(
    t: torch.Tensor,
    mesh_shape: tuple[int, ...] | None = None,
    partition_spec: PartitionSpec | None = None,
) -> XLAShardedTensor:
    if not isinstance(t, XLAShardedTensor):
        return XLAShardedTensor(t, mesh_shape, partition_spec)
    t.mesh_shape = mesh_shape or t.mesh_shape
    t.partition_spec = t.partition_spec if partition_spec is None else partition_spec
    t.invalidate_spec_cache()
    return t


def wrap_if_sharded(x: Any) -> Any:
    return x if notation.tiling_of(x) is None else wrap_as_sharded_tensor(x)
