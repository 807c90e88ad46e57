"""The operators that copy a view or change a tensor's metadata, in terms of plain views."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_map

from _lazuli.fx.operators import aten, value_of


def _sibling(op: OpOverload, suffix: str) -> Any:
    """The overload with the same parameters, of the operator without the suffix."""
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix(suffix))
    parameters = [(p.name, str(p.type)) for p in op._schema.arguments]
    overloads = (getattr(packet, name) for name in packet.overloads())
    alike = (
        o for o in overloads if [(p.name, str(p.type)) for p in o._schema.arguments] == parameters
    )
    return next(alike, packet)


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _copy_of(view: Any) -> Callable[..., Any]:
    def apply(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Unlike `view`, `view_copy` takes any layout.
        source = _dense(x) if view is aten.view.default else x
        return tree_map(_dense, view(source, *args, **kwargs))

    return apply


def _stored(x: torch.Tensor) -> Any:
    """The number of elements from the tensor's first to the end of its storage."""
    return x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()


def _resized(x: torch.Tensor, size: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    """It reads the storage in order. Elements beyond that are undefined; here they are zeros."""
    if memory_format is None and statically_known_true(sym_eq(list(x.shape), list(size))):
        return aten.alias(x)
    strides = torch.empty(size, memory_format=memory_format, device=x.device).stride()
    if math.prod(size) > _stored(x):
        x = aten.constant_pad_nd(x.as_strided([_stored(x)], [1]), [0, math.prod(size) - _stored(x)])
    return x.as_strided(size, strides)


def _resized_as(x: torch.Tensor, other: torch.Tensor, memory_format: Any = None) -> torch.Tensor:
    return _resized(x, other.shape, memory_format)


_IN_PLACE: dict[Any, Callable[..., Any]] = {
    aten.resize_.default: _resized,
    aten.resize_as_.default: _resized_as,
    aten.set_.source_Tensor: lambda _, source: aten.alias(source),
}


@functools.cache
def view_copies() -> dict[Any, Callable[..., Any]]:
    """Their decompositions."""
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    names = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    packets = [getattr(aten, f"{name}_copy") for name in names if f"{name}_copy" in names]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    table = {
        op: _copy_of(_sibling(op, "_copy"))
        for op in overloads
        if torch.Tag.view_copy in op.tags and not op._schema.is_mutable
    }
    del table[aten.lift_fresh_copy.default]  # It is how a constant enters a graph.
    return table | {
        aten._reshape_copy.default: _copy_of(aten.reshape.default),
        aten.resize.default: lambda x, *args, **kwargs: _resized(x.clone(), *args, **kwargs),
        aten.resize_as.default: lambda x, *args, **kwargs: _resized_as(x.clone(), *args, **kwargs),
    }


def _changes_metadata(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.inplace_view in target.tags


def plain_form(op: OpOverload) -> Callable[..., Any]:
    if not _changes_metadata(op):
        return view_copies().get(op, op)
    if op.overloadpacket is aten.set_ and op not in _IN_PLACE:
        raise ValueError(f"cannot export {op}, which has no form in StableHLO")
    return _IN_PLACE.get(op) or _sibling(op, "_")


def _aliases(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def _layout(x: torch.Tensor) -> str:
    return str((x.shape, x.stride(), x.storage_offset()))


def refuse_reshaped_inputs(graph: Graph) -> None:
    for source in graph.find_nodes(op="placeholder"):
        for node in source.users:
            if not (_changes_metadata(node.target) and node.args[0] is source):
                continue
            moved = node.target.overloadpacket is aten.set_
            if moved or _layout(value_of(node)) != _layout(value_of(source)):
                raise ValueError(f"cannot export {node.target}, which writes to {source.name}")


def grows_shared_storage(op: OpOverload, args: Any, result: Any, alive: Iterable[Any]) -> bool:
    """In eager the other views would follow the storage, which a plain form cannot do."""
    if op.overloadpacket not in (aten.resize_, aten.resize_as_) or _aliases(result, args[0]):
        return False
    return any(torch.is_tensor(x) and x is not args[0] and _aliases(x, args[0]) for x in alive)
