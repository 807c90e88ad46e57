"""Gives tensors the layouts that eager gives them, where that would show.

Tracing lays out the results of a few operators otherwise. `as_strided` would show it, and so would
a random mask, which is drawn in the order of memory. So the calls that lead to `as_strided` or one
of those operators are run on zeros, and each result is put in the order found there.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map

from _lazuli.fx.operators import SYMBOLIC

# Found by tracing all of OpInfo on permuted operands. Each says for which calls and operands.
_LAID_OUT_OTHERWISE: dict[str, Callable[[Node, Any], bool]] = {
    **dict.fromkeys(
        ("roll", "fft_fftshift", "fft_ifftshift", "channel_shuffle", "copysign", "isin", "normal"),
        lambda node, x: True,
    ),
    **dict.fromkeys(("floor_divide", "floordiv", "rrelu", "log_sigmoid"), lambda node, x: True),
    **dict.fromkeys(("div", "divide"), lambda node, x: node.kwargs.get("rounding_mode") == "floor"),
    **dict.fromkeys(("batch_norm", "native_batch_norm"), lambda node, x: x.dim() == 3),
    "pad": lambda node, x: x.dim() == 5,
}


def _lay_out(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.size(), order, dtype=x.dtype, device=x.device).copy_(x)


def _name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _may_be_laid_out_otherwise(node: Node) -> bool:
    if _name(node) not in _LAID_OUT_OTHERWISE:
        return False
    values = (operand.meta.get("example_value") for operand in node.all_input_nodes)
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    if any(map(is_traceable_wrapper_subclass, tensors)):
        return False
    return any(
        _LAID_OUT_OTHERWISE[_name(node)](node, x)
        and not statically_known_true(sym_eq(x.stride(), make_contiguous_strides_for(x.shape)))
        for x in tensors
    )


def _reads_strides(node: Node) -> bool:
    return _name(node).startswith("as_strided")


def _to_pin(module: GraphModule) -> list[Node]:
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    needed = set(filter(_may_be_laid_out_otherwise, calls))
    if needed:  # After the first, the traced layouts no longer tell which others are.
        needed.update(node for node in calls if _name(node) in _LAID_OUT_OTHERWISE)
    for node in reversed(calls):
        if node in needed or _reads_strides(node):
            needed.update(node.all_input_nodes)
    return [node for node in module.graph.nodes if node in needed]


def _strides_come_from_tracing() -> bool:
    """A function that asks for strides and calls `as_strided` was told the traced ones."""
    names = (set(code.co_names) for code in torch._guards.TracingContext.get_traced_code() or ())
    return any("stride" in used and any(n.startswith("as_strided") for n in used) for used in names)


def _stand_in(traced: Any) -> Any:
    """A real value like a traced one."""
    if isinstance(traced, SYMBOLIC):
        return traced.node.hint
    if not isinstance(traced, torch.Tensor) or traced.layout != torch.strided:
        return traced
    sizes, strides = ([*map(_stand_in, numbers)] for numbers in (traced.size(), traced.stride()))
    if None in sizes + strides:
        return None
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.zeros(span, dtype=traced.dtype, device=traced.device).as_strided(sizes, strides)


def _is_safe_to_run(node: Node) -> bool:
    """Operators from outside ATen may have effects."""
    target = getattr(node.target, "default", node.target)
    is_foreign = isinstance(target, torch._ops.OperatorBase) and target.namespace != "aten"  # type: ignore[attr-defined]
    return node.op in ("call_function", "call_method") and not is_foreign


def _eager_values(nodes: list[Node]) -> dict[Node, Any]:
    values: dict[Node, Any] = {}
    forked = torch.random.fork_rng(devices=[], device_type="cpu")
    with unset_fake_temporarily(), torch.no_grad(), forked:
        for node in nodes:
            # Where eager refuses zeros, as it does for a divisor, the traced layout stays.
            with contextlib.suppress(Exception):
                if _is_safe_to_run(node):
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    target: Any = node.target
                    call = getattr(type(args[0]), target) if node.op == "call_method" else target
                    values[node] = call(*args, **kwargs)
            if node not in values:
                values[node] = tree_map(_stand_in, node.meta.get("example_value"))
    return values


def _pin(module: GraphModule, nodes: list[Node]) -> None:
    traced = {node: node.meta.get("example_value") for node in nodes}
    storages = set()
    for node, value in (traced if _strides_come_from_tracing() else _eager_values(nodes)).items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            continue
        is_new = value.untyped_storage() not in storages
        storages.add(value.untyped_storage())
        if not (is_new and node.op.startswith("call") and value.dim() > 1):
            continue
        with module.graph.inserting_after(node):
            pinned = module.graph.call_function(_lay_out, (node, list(value.dim_order())))
        pinned.meta = dict(node.meta)
        node.replace_all_uses_with(pinned, functools.partial(operator.is_not, pinned))
    module.recompile()


def pin_layouts(root: GraphModule) -> None:
    """Changes a graph from Dynamo, and those inside it."""
    for module in root.modules():
        if isinstance(module, GraphModule) and (nodes := _to_pin(module)):
            _pin(module, nodes)
