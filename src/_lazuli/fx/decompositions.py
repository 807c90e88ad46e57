"""Rewrites, made while tracing, of operators that have no lowering of their own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import OpOverload

from _lazuli import _C, counter_rng
from _lazuli.fx.operators import aten, is_view, traits
from _lazuli.settings import Config

prims = torch.ops.prims

# The foreach operators whose plain form has another name.
_RENAMED = {"norm": "linalg_vector_norm", "minimum": "clamp_max", "maximum": "clamp_min"}
_KEYWORD = {"addcmul": "value", "addcdiv": "value"}
# Operators outside PyTorch's core table whose decompositions keep eager's results.
_MORE = [aten.unbind_copy, aten.narrow_copy, aten.dist, aten.ldexp, aten._euclidean_dist]
_MORE += [aten.rrelu_with_noise_backward]
# The operators of `quantized_decomposed` that read no value on the host.
_QUANTIZERS = [
    f"{way}_per_{unit}"
    for way in ("quantize", "dequantize")
    for unit in ("tensor", "channel", "token")
]
_QUANTIZERS += ["dequantize_per_channel_group", "choose_qparams_per_token"]
_QUANTIZERS += ["choose_qparams_per_token_asymmetric"]


def _eager_mask(x: torch.Tensor, p: float) -> torch.Tensor:
    """Eager draws in the order in which `x` lies in memory."""
    order = x.dim_order()
    blank = torch.empty([x.size(dim) for dim in order], dtype=torch.bool, device=x.device)
    return aten.bernoulli.p(blank, 1 - p).permute([order.index(dim) for dim in range(x.dim())])


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False or p == 0:
        return NotImplemented
    if p == 1:  # Eager's dropout draws nothing then.
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    counts = Config().dropout == "counter" and x.numel() < 2**31
    mask = _C.dropout_mask(x, p, x.device) if counts else _eager_mask(x, p)
    return x * mask.to(x.dtype).div(1 - p), mask


def _with_defaults(op: OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        rest = op._schema.arguments[len(args) :]
        return function(*args, *(kwargs.get(item.name, item.default_value) for item in rest))

    return apply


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


def replace_prims(graph: torch.fx.Graph) -> None:
    """PyTorch adds these after decompositions have run, where a float has become a tensor."""
    for node in graph.find_nodes(op="call_function", target=prims.convert_element_type.default):
        node.target, node.args, node.kwargs = (
            aten._to_copy.default,
            node.args[:1],
            {"dtype": node.args[1]},
        )
    for node in graph.nodes:
        if str(node.target) == "prims.fma.default":
            node.target, node.args = aten.addcmul.default, (node.args[2], *node.args[:2])


def _quantizers() -> dict[OpOverload, Callable[..., Any]]:
    """Their kernels are ATen's operators. They exist once a quantizing library is imported."""
    packets = (getattr(torch.ops.quantized_decomposed, name, None) for name in _QUANTIZERS)
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    return {op.default: functools.partial(op.default._op_dk, key) for op in packets if op}


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    return _aten_decompositions() | _quantizers()


@functools.cache
def _aten_decompositions() -> dict[OpOverload, Callable[..., Any]]:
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
    table.update(counter_rng.decompositions())
    table[aten.native_dropout.default] = _dropout
    for op, function in (
        (aten._native_multi_head_attention.default, _C.multi_head_attention),
        (aten._transformer_encoder_layer_fwd.default, _C.encoder_layer),
    ):
        table[op] = _with_defaults(op, function)
    return table
