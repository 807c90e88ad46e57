"""Shards tensors, and says how they are sharded."""

from typing import Any, TypeVar

import torch

from _lazuli import _C
from _lazuli.settings import Config
from _lazuli.sharding.description import Sharding
from _lazuli.sharding.mesh import Mesh, Spec, check_size
from _lazuli.xla.tiling import Text, Tiling

AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)

_checked_meshes: set[str] = set()
_config = Config()


def text_of(mesh: Mesh, spec: Spec, shape: Any) -> Text:
    """It is written so that Dynamo can trace it."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a lazuli.Mesh, not {type(mesh).__name__}")
    dims = []
    for size, names in zip(shape, mesh._axes_of(spec, len(shape)), strict=True):
        parts = 1
        for name in names:
            parts *= mesh.shape[mesh.names.index(name)]
        dims.append((size, parts, ", ".join([f'"{name}"' for name in names])))
    return mesh._text, tuple(dims)


def _check_mesh(text: str, shape: tuple[int, ...]) -> None:
    if _config.backend != "xla":
        raise RuntimeError(
            f"sharding needs the XLA back end, but the setting `backend` is {_config.backend!r}. "
            'Set LAZULI_BACKEND=xla, or lazuli.config.backend = "xla".'
        )
    if text not in _checked_meshes:
        check_size(shape)
        _checked_meshes.add(text)


# As `torch.compiler.assume_constant_result` does, which takes a second to import.
_check_mesh._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_in_use() -> bool:
    return bool(_checked_meshes)


def _check_tensor(tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise ValueError(f"only dense tensors are sharded, but this one is {tensor.layout}")


def _leave_meta(tensor: torch.Tensor) -> None:
    empty = torch.empty_like(tensor, device="lazuli", requires_grad=tensor.requires_grad)
    empty.__class__, empty.__dict__ = type(tensor), tensor.__dict__
    torch.utils.swap_tensors(tensor, empty)


def shard(tensor: AnyTensor, mesh: Mesh, spec: Spec, *, gradients: bool = True) -> AnyTensor:
    """Spreads a tensor over a mesh, in place, and returns it. Its gradients follow it.

    `spec` has an entry for each dimension: None, the axis that splits it, or a tuple of axes.
    A meta tensor becomes an empty one on the device.
    """
    _check_tensor(tensor)
    text, dims = text_of(mesh, spec, tensor.shape)
    _check_mesh(text, mesh.shape)
    if torch.compiler.is_compiling():
        axes = "".join([f"{dim[2]};" for dim in dims])
        if tensor.is_complex():
            return tensor
        return torch.ops.lazuli.shard(tensor, text, axes, [dim[1] for dim in dims])
    if tensor.is_meta:
        _leave_meta(tensor)
    if tensor.device.type != "lazuli":
        raise ValueError(
            f'the tensor to shard is on {tensor.device}: first move it with .to("lazuli")'
        )
    if tensor.is_complex():
        _C.shard(_as_real(tensor), (text, (*dims, (2, 1, ""))), False)
    else:
        _C.shard(tensor, (text, dims), gradients)
    return tensor


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)


def is_ours(tensor: Any) -> bool:
    """Whether it is a dense tensor on a storage of the device, and no wrapper around one."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.device.type == "lazuli"
        and tensor.layout == torch.strided
        and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    )


def sharding(tensor: torch.Tensor) -> Sharding | None:
    """How a tensor is spread; None if it is on no mesh. It ends the step if XLA has yet to choose.

    For a view that has no dimension along a split one, the shape is that of its storage.
    """
    _check_tensor(tensor)
    if not is_ours(tensor):
        return None
    real = _as_real(tensor) if tensor.is_complex() else tensor
    if _C.shardings_of(real)[0] is None and _C.is_pending(real):
        _C.sync()
    stored, own = _C.shardings_of(real)
    if own is not None and not any(dim[2] for dim in own[1][tensor.dim() :]):
        return Sharding._of(Tiling.parse((own[0], own[1][: tensor.dim()])))
    return stored and Sharding._of(Tiling.parse(stored))


def follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Gives gradients and state their parameter's sharding, however they have been made."""
    for group in optimizer.param_groups if is_in_use() else ():
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            for value in (parameter.grad, *(state.values() if isinstance(state, dict) else ())):
                if isinstance(value, torch.Tensor):
                    _C.shard_like(value, parameter)


def serve_torch_compile() -> None:
    def keep(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.sharding = inputs[1:]

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return torch.ops.lazuli.shard(grad, *ctx.sharding), None, None, None

    torch.library.register_autograd("lazuli::shard", backward, setup_context=keep)
    torch.fx.node.has_side_effect(torch.ops.lazuli.shard.default)
