"""The collectives of `torch_xla.core.xla_model`."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp
from torch.utils._pytree import tree_map_only

from _lazuli.compat import ranks
from _lazuli.compat.ranks import Groups
from _lazuli.compat.steps import mark_step
from _lazuli.compat.unsupported import refusal
from _lazuli.settings import Config

_config = Config()
_REDUCTIONS = {
    "sum": ReduceOp.SUM,
    "mul": ReduceOp.PRODUCT,
    "and": ReduceOp.BAND,
    "or": ReduceOp.BOR,
    "min": ReduceOp.MIN,
    "max": ReduceOp.MAX,
}


def _group_and_copy(tensor: torch.Tensor, groups: Groups) -> tuple[Any, torch.Tensor]:
    """On XLA, a collective of all processes is a part of the step. Others go through the host."""
    group, device = ranks.group(groups), torch.device("cpu")
    has_all = group.size() == ranks.world_size()
    if tensor.device.type == "lazuli" and _config.backend == "xla" and has_all:
        ranks.join_devices()
        device = tensor.device
    return group, tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


@torch.no_grad()
def _update_together(
    tensors: Sequence[torch.Tensor], collective: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """One collective for each type, since each ends a step."""
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        alike = [tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind]
        flat = collective(torch.cat([t.flatten() for t in alike]))
        for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _reduced(reduce_type: str, tensor: torch.Tensor, scale: float, groups: Groups) -> torch.Tensor:
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"{reduce_type!r} is not one of {', '.join(_REDUCTIONS)}")
    if ranks.replica_count() > 1:
        group, copy = _group_and_copy(tensor, groups)
        group.allreduce([copy], _REDUCTIONS[reduce_type]).wait()
        tensor = copy.to(tensor.device)
    return tensor.clone() if scale == 1 else (tensor * scale).to(tensor.dtype)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, *options: Any) -> torch.Tensor:
        ctx.options = options
        return _reduced(options[0], tensor, *options[1:])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        reduce_type, scale, groups = ctx.options
        if reduce_type != "sum":
            raise NotImplementedError(f"lazuli has no gradient for all_reduce({reduce_type!r})")
        return _reduced(reduce_type, grads[0], scale, groups), None, None, None


def all_reduce(
    reduce_type: str, inputs: Any, scale: float = 1, groups: Groups = None, pin_layout: bool = True
) -> Any:
    """A tensor gives a new tensor; those of a list are reduced in place."""
    if isinstance(inputs, torch.Tensor):
        return _AllReduce.apply(inputs, reduce_type, scale, groups)
    _update_together(inputs, lambda flat: _reduced(reduce_type, flat, scale, groups))
    return inputs


def _gathered(tensor: torch.Tensor, groups: Groups) -> list[torch.Tensor]:
    group, host = ranks.group(groups), tensor.detach().cpu().contiguous()
    parts = [torch.empty_like(host) for _ in range(group.size())]
    group.allgather([parts], [host]).wait()
    return parts


def all_gather(
    value: torch.Tensor,
    dim: int = 0,
    groups: Groups = None,
    output: torch.Tensor | None = None,
    pin_layout: bool = True,
) -> torch.Tensor:
    own = torch.atleast_1d(value.detach())
    parts = _gathered(own, groups) if ranks.replica_count() > 1 else [own]
    whole = torch.cat(parts, dim).to(value.device)
    return whole if output is None else output.copy_(whole)


def collective_broadcast(
    tensors: Sequence[torch.Tensor],
    root_ordinal: int = 0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> None:
    if groups:
        raise NotImplementedError(refusal("collective_broadcast within groups"))
    if not 0 <= root_ordinal < ranks.replica_count():
        raise ValueError(f"no replica of {ranks.replica_count()} has the ordinal {root_ordinal}")

    def broadcast(flat: torch.Tensor) -> torch.Tensor:
        group, copy = _group_and_copy(flat, None)
        group.broadcast(copy, root_ordinal).wait()
        return copy

    if ranks.replica_count() > 1:
        _update_together(list(tensors), broadcast)


def _exchange(data: Any, groups: Groups = None) -> list[Any]:
    if ranks.world_size() == 1:
        return [data]
    mine = torch.frombuffer(bytearray(pickle.dumps(data)), dtype=torch.uint8)
    longest = int(max(_gathered(torch.tensor(len(mine), device="cpu"), groups)))
    padded = torch.nn.functional.pad(mine, (0, longest - len(mine)))
    return [pickle.loads(part.numpy().tobytes()) for part in _gathered(padded, groups)]


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    mark_step()
    tags, payloads = zip(*_exchange((tag, payload), [replicas] if replicas else None), strict=True)
    if len(set(tags)) > 1:
        raise RuntimeError(f"the replicas are at different rendezvous: {list(tags)}")
    return list(payloads)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    payload = pickle.dumps(tree_map_only(torch.Tensor, torch.Tensor.cpu, data))
    return reduce_fn(list(map(pickle.loads, rendezvous(tag, payload))))


def _fetch_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return [p.grad for p in parameters if p.grad is not None]


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    if ranks.replica_count() > 1:
        all_reduce("sum", _fetch_gradients(optimizer), 1 / ranks.replica_count(), groups)


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])
    mark_step()
