"""`SpmdFullyShardedDataParallel`, which marks a module's parameters and its output."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from _lazuli.compat.spmd.marks import mark
from _lazuli.compat.spmd.mesh import Mesh, get_global_mesh
from _lazuli.compat.spmd.notation import tiling_of
from _lazuli.compat.spmd.wrapping import wrap_children

__all__ = ["SpmdFullyShardedDataParallel"]


def _split(tensor: torch.Tensor, mesh: Mesh, dim: int, axes: tuple[str, ...]) -> None:
    spec = tuple([axes if each == dim else None for each in range(tensor.dim())])
    mark(tensor, mesh.get_op_sharding(spec))


def _split_batch(axes: tuple[str, ...], output: Any, mesh: Mesh) -> None:
    first = output[0] if isinstance(output, tuple) and output else output
    if not isinstance(first, torch.Tensor):
        raise RuntimeError(
            f"the module returns a {type(output).__name__}, and not a tensor or a tuple that "
            "starts with one: give shard_output"
        )
    _split(first, mesh, 0, axes)


class SpmdFullyShardedDataParallel(nn.Module):
    """Each parameter that has no sharding is split along its longest dimension."""

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], Any] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        super().__init__()
        if (mesh := mesh or get_global_mesh()) is None:
            raise ValueError("give a mesh, or call set_global_mesh first")
        axes = (extra_data_axis, "fsdp") if extra_data_axis else ("fsdp",)
        mesh.get_op_sharding(axes)  # For its errors.
        parts = [module] if auto_wrap_policy is None else module.modules()
        if any(isinstance(part, SpmdFullyShardedDataParallel) for part in parts):
            raise RuntimeError("the module, or one that the policy would visit, is already wrapped")
        self._mesh = mesh
        self._shard_output = shard_output or functools.partial(_split_batch, axes)
        if auto_wrap_policy is not None:
            wrapper = auto_wrapper_callable or SpmdFullyShardedDataParallel
            wrap = functools.partial(wrapper, mesh=mesh, shard_output=self._shard_output)
            wrap_children(module, auto_wrap_policy, wrap)
        self._orig_module = module.to("lazuli")
        for parameter in module.parameters():
            if tiling_of(parameter) is None:
                longest = max(range(parameter.dim()), key=parameter.size, default=0)
                _split(parameter, mesh, longest, ("fsdp",))

    @property
    def module(self) -> Any:
        return self._orig_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._orig_module(*args, **kwargs)
        self._shard_output(output, self._mesh)
        return output

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_orig_module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]
