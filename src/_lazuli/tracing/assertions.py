"""Keeps in a trace the checks on data that eager makes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import traceback
from torch.overrides import TorchFunctionMode

from _lazuli.fx.operators import aten

Table = dict[Any, Callable[..., Any]]

BAD_INDEX = "an index is out of range"
BAD_PROBABILITY = "an input or a target is not between 0 and 1"


def assertion(condition: torch.Tensor, message: str = "an assertion failed") -> None:
    """As an index, which every back end checks even if nothing uses the result."""
    with traceback.annotate({"assertion": message}):
        condition.new_zeros(1).index_select(0, condition.logical_not().any().long())


def _require_indices(index: torch.Tensor, end: Any, start: int = 0) -> None:
    assertion((index >= start) & (index < end), BAD_INDEX)


def _indices_along(x: torch.Tensor, dim: int, index: torch.Tensor, *_: Any, **__: Any) -> None:
    _require_indices(index, x.shape[dim] if x.dim() else 1)


def _unpooling(x: torch.Tensor, index: torch.Tensor, size: Sequence[int], *_: Any) -> None:
    _require_indices(index, math.prod(size))


def _labels(x: torch.Tensor, target: torch.Tensor, *_: Any) -> None:
    _require_indices(target, x.shape[-1] if x.dim() else 1, start=-1)


def _probabilities(x: torch.Tensor, target: torch.Tensor, *_: Any, **__: Any) -> None:
    assertion((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), BAD_PROBABILITY)


# What eager's kernels check and PyTorch's decompositions, in some release, do not.
_PRECONDITIONS: Table = {
    aten.binary_cross_entropy.default: _probabilities,
    aten.index_add.default: _indices_along,
    aten.index_copy.default: _indices_along,
    aten.max_unpool2d.default: _unpooling,
    aten.max_unpool3d.default: _unpooling,
    aten.multilabel_margin_loss_forward.default: _labels,
}
_ASSERTIONS: Table = {
    aten._assert_async.default: assertion,
    aten._assert_async.msg: assertion,
    aten._assert_tensor_metadata.default: lambda *_, **__: None,
}


def with_assertions(table: Table) -> Table:
    def checked(op: Any) -> Callable[..., Any]:
        def decomposition(*args: Any, **kwargs: Any) -> Any:
            _PRECONDITIONS[op](*args, **kwargs)
            return table[op](*args, **kwargs)

        return decomposition

    return table | {op: checked(op) for op in _PRECONDITIONS if op in table} | _ASSERTIONS


class CheckedOneHot(TorchFunctionMode):
    """ATen's `one_hot` leaves out its check while it is traced, and no table sees a composite."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op in (torch.nn.functional.one_hot, aten.one_hot.default):
            _require_indices(args[0] if args else kwargs["input"], result.shape[-1])
        return result
