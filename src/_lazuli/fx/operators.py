"""What can be compiled, and how each operator treats storages."""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from _lazuli import _C

aten = torch.ops.aten

# The values of the C++ enumerations, for arguments that are passed as integers.
ENUMERATIONS: dict[Any, int] = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (bool, int, float, str, torch.device, type(None), *SYMBOLIC)
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
# These reach a storage by absolute position, and so beyond the tensor that they are given.
ABSOLUTE = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy)


class Traits(NamedTuple):
    traceable: bool
    library: bool
    lowered: bool


@functools.cache
def traits(op: OpOverload) -> Traits:
    return Traits(*_C.describe_operator(op._schema.name, op._schema.overload_name))


def value_of(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and (
        target.is_view or target.overloadpacket in _UNDECLARED_VIEWS
    )


def _is_ordinary(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return (
            value.dtype in ENUMERATIONS
            and value.layout == torch.strided
            and value.device.type in ("cpu", "lazuli")
            and not (value.is_neg() or value.is_nested)
        )
    if isinstance(value, list | tuple):
        return all(map(_is_ordinary, value))
    return isinstance(value, _PLAIN) or (
        isinstance(value, torch.dtype | torch.layout | torch.memory_format)
        and value in ENUMERATIONS
    )


def is_compilable(node: Node) -> bool:
    """Whether a call can be part of a trace. `getitem` can if the call that it reads from is."""
    target = node.target
    if target is operator.getitem or not isinstance(target, OpOverload) or "val" not in node.meta:
        return False
    if not (traits(target).traceable or (is_view(target) and target.namespace == "aten")):
        return False
    if torch.Tag.inplace_view in target.tags or target.overloadpacket.__name__.startswith(
        "_foreach"
    ):
        return False
    if any("val" not in source.meta for source in node.all_input_nodes):
        return False
    arguments = [value_of(leaf) for leaf in tree_leaves((node.args, node.kwargs))]
    if target is aten.index.Tensor and any(
        isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)
        for index in arguments[1:]
    ):
        return False
    return all(map(_is_ordinary, [*arguments, node.meta["val"]]))
