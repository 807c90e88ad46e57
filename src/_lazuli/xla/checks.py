"""Eager's checks on data. StableHLO cannot raise, so a program returns which of them failed."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node, traceback

from _lazuli.fx.operators import aten
from _lazuli.observe.places import place_in

Table = dict[Any, Callable[..., Any]]

BAD_INDEX = "an index is out of range"
FAILED_ASSERTION = "an assertion failed"
# For any other operator, a check is on its indices.
_CAUSES = {
    **dict.fromkeys(["div", "floor_divide", "fmod", "remainder"], "ZeroDivisionError"),
    "binary_cross_entropy": "an input or a target is not between 0 and 1",
    "_embedding_bag": "an index or an offset is out of range",
    "histc": "the range is not finite",
    "masked_scatter": "the source has fewer elements than the mask chooses",
}
# For a bad index, eager raises IndexError in these, and RuntimeError in all others.
_RAISE_INDEX_ERROR = ("embedding", "index", "nll_loss", "put", "select", "take")


def failure(node: Node, cause: str | None = None) -> dict[str, str]:
    """The manifest's entry for a check that this node makes."""
    op = node.meta.get("original_aten") or node.target
    name = getattr(op, "overloadpacket", op).__name__.rstrip("_").removesuffix("_forward_only")
    cause = cause or node.meta.get("custom", {}).get("assertion") or _CAUSES.get(name, BAD_INDEX)
    is_index_error = cause == BAD_INDEX and name.startswith(_RAISE_INDEX_ERROR)
    # The folders of the machine that exports are nothing to the one that runs.
    line = os.path.basename(place_in(node.stack_trace).line)
    return {
        "error": "IndexError" if is_index_error else "RuntimeError",
        "message": f"{cause}, in {name}{line and f' at {line}'}",
    }


def assertion(condition: torch.Tensor, message: str = FAILED_ASSERTION) -> None:
    """In operators that Lazuli lowers: an index is checked even if nothing uses the result."""
    with traceback.annotate({"assertion": message}):
        condition.new_zeros(1).index_select(0, condition.logical_not().any().long())


def _require_indices(index: torch.Tensor, end: Any, start: int = 0) -> None:
    aten._assert_async.msg(((index >= start) & (index < end)).all(), BAD_INDEX)


def _indices_along(x: torch.Tensor, dim: int, index: torch.Tensor, *_: Any, **__: Any) -> None:
    _require_indices(index, x.shape[dim] if x.dim() else 1)


def _unpooling(x: torch.Tensor, index: torch.Tensor, size: Sequence[int], *_: Any) -> None:
    _require_indices(index, math.prod(size))


def _labels(x: torch.Tensor, target: torch.Tensor, *_: Any) -> None:
    _require_indices(target, x.shape[-1] if x.dim() else 1, start=-1)


def _probabilities(x: torch.Tensor, target: torch.Tensor, *_: Any, **__: Any) -> None:
    inside = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    aten._assert_async.msg(inside.all(), _CAUSES["binary_cross_entropy"])


# What eager's kernels check and PyTorch's decompositions, in some release, do not.
_PRECONDITIONS: Table = {
    aten.binary_cross_entropy.default: _probabilities,
    aten.index_add.default: _indices_along,
    aten.index_copy.default: _indices_along,
    aten.max_unpool2d.default: _unpooling,
    aten.max_unpool3d.default: _unpooling,
    aten.multilabel_margin_loss_forward.default: _labels,
}


def with_preconditions(table: Table) -> Table:
    def checked(op: Any) -> Callable[..., Any]:
        def decomposition(*args: Any, **kwargs: Any) -> Any:
            _PRECONDITIONS[op](*args, **kwargs)
            return table[op](*args, **kwargs)

        return decomposition

    return table | {op: checked(op) for op in _PRECONDITIONS if op in table}


def one_hot(index: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """ATen's own leaves out its check while it is traced."""
    if isinstance(num_classes, int) and num_classes < 0:
        raise ValueError("cannot export aten.one_hot, whose size depends on the data")
    _require_indices(index, num_classes)
    return (index.unsqueeze(-1) == torch.arange(num_classes, device=index.device)).long()
