"""Rewrites, made while tracing, of operators that have no lowering of their own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import OpOverload

from _lazuli.fx.operators import aten, is_view, traits

# The foreach operators whose plain form has another name.
_RENAMED = {"norm": "linalg_vector_norm", "minimum": "clamp_max", "maximum": "clamp_min"}
_KEYWORD = {"addcmul": "value", "addcdiv": "value"}
# Operators outside PyTorch's core table whose decompositions keep eager's results.
_MORE = [aten.unbind_copy, aten.narrow_copy, aten.dist, aten.ldexp, aten._euclidean_dist]


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Only the mask is left to ATen, which draws it as eager's dropout does."""
    if train is False or p in (0, 1):
        return NotImplemented
    order = x.dim_order()
    blank = torch.empty([x.size(dim) for dim in order], dtype=torch.bool, device=x.device)
    mask = aten.bernoulli.p(blank, 1 - p).permute([order.index(dim) for dim in range(x.dim())])
    return x * mask.to(x.dtype).div(1 - p), mask


def _one_by_one(op: OpOverload) -> Callable[..., list[torch.Tensor]]:
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    plain = getattr(aten, _RENAMED.get(name, name))

    def apply(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        results = []
        for i in range(count):
            items = [arg[i] if isinstance(arg, list | tuple) else arg for arg in args]
            keywords = dict(kwargs)
            if name in _KEYWORD and len(items) == 4:
                factor = items.pop()
                keywords[_KEYWORD[name]] = factor[i].item() if torch.is_tensor(factor) else factor
            if name == "norm" and len(items) == 3:
                keywords["dtype"] = items.pop()
            results.append(plain(*items, **keywords))
        return results

    return apply


def _foreach_operators() -> list[OpOverload]:
    names = {
        name.removeprefix("aten::").partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::_foreach_")
    }
    packets = [
        getattr(aten, name)
        for name in names
        if not name.endswith("_") and hasattr(aten, name.removeprefix("_foreach_"))
    ]
    overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [op for op in overloads if not op._schema.is_mutable]


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    known = {**core_aten_decompositions().materialize(), **get_decompositions(_MORE)}
    table = {
        op: rule
        for op, rule in known.items()
        if isinstance(op, OpOverload)
        and op.namespace == "aten"
        and not (traits(op).lowered or traits(op).library or is_view(op))
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    }
    table.update({op: _one_by_one(op) for op in _foreach_operators()})
    table[aten.native_dropout.default] = _dropout
    return table
