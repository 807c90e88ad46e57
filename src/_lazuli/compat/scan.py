"""`torch_xla.experimental.scan` and `scan_layers`, as loops that the step records in full."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

__all__ = ["scan", "scan_layers"]


def _copied(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.clone, tree)


def _stacked(*parts: Any) -> torch.Tensor | None:
    return None if all(part is None for part in parts) else torch.stack(parts)


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: Any = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """The last carry, and the stacked outputs of `carry, y = fn(carry, x)` for each row of `xs`."""
    if not callable(fn):
        raise ValueError(f"scan needs a function, not {fn!r}")
    leaves, structure = tree_flatten(xs)
    if not all(torch.is_tensor(leaf) and leaf.dim() > 0 for leaf in leaves):
        raise ValueError("each leaf of scan's xs must be a tensor with a dimension to scan")
    lengths = sorted({len(leaf) for leaf in leaves})
    if len(lengths) != 1 or lengths == [0]:
        raise ValueError(f"the tensors of scan's xs need one length above 0, and have {lengths}")
    carry, ys = init, []
    for row in zip(*(leaf.unbind() for leaf in leaves), strict=True):
        # `fn` may write to its arguments, which must reach neither the caller's nor earlier ys.
        carry, y = fn(_copied(carry), _copied(tree_unflatten(row, structure)))
        ys.append(_copied(y))
    return carry, tree_map(_stacked, *ys)


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: Any,
    partition_fn: Any = None,
    is_layer_pure: bool = False,
) -> Any:
    """Applies the layers in turn. A tuple is a layer's several arguments."""
    carry = _copied(input_data)
    for layer in layers:
        carry = layer(*carry) if isinstance(carry, tuple) else layer(carry)
    return carry
