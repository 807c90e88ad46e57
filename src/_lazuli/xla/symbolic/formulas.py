"""Decompositions that PyTorch lacks, or has only for fixed sizes."""

from collections.abc import Callable
from typing import Any

import torch

from _lazuli.fx.operators import aten
from _lazuli.quantization import operator
from _lazuli.xla.checks import FAILED_ASSERTION, one_hot
from _lazuli.xla.symbolic.resizing import RESIZING


def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    # The zero is for a source that is empty.
    values = torch.cat([source.new_zeros(1), source.flatten()])
    return torch.where(mask, values[mask.flatten().cumsum(0)].view(x.shape), x)


def _cdist(a: torch.Tensor, b: torch.Tensor, p: float, mode: int | None) -> torch.Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


FORMULAS: dict[Any, Callable[..., Any]] = {
    **RESIZING,
    # PyTorch drops this form as dead code.
    aten._assert_async.default: lambda x: aten._assert_async.msg(x, FAILED_ASSERTION),
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten.one_hot.default: one_hot,
    aten._cdist_forward.default: _cdist,
    aten.masked_scatter.default: _masked_scatter,
    operator.OPERATOR: operator.decomposed,
}
