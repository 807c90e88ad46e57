"""Rewrites all operators into those that have rules."""

import functools
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

from _lazuli.export.symbolic import ops  # noqa: F401
from _lazuli.export.symbolic.arrays import opmath
from _lazuli.export.symbolic.rules import rule_for
from _lazuli.fx.operators import aten
from _lazuli.quantization import convolution, operator
from _lazuli.tracing.assertions import Table


def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    # The zero is for a source that is empty.
    values = torch.cat([source.new_zeros(1), source.flatten()])
    return torch.where(mask, values[mask.flatten().cumsum(0)].view(x.shape), x)


def _cdist(a: torch.Tensor, b: torch.Tensor, p: float, mode: int | None) -> torch.Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _batch_norm(*arguments: Any) -> Any:
    """PyTorch's goes by way of an operator that writes to the statistics."""
    return aten._native_batch_norm_legit_functional(*arguments[:5], False, *arguments[5:])[:3]


def _grid_sampler(
    x: torch.Tensor, grid: torch.Tensor, mode: int = 0, padding: int = 0, aligned: bool = False
) -> torch.Tensor:
    """PyTorch's takes a symbolic side for more than 1, and reflects by the distance of its ends."""
    reflects = padding == 2 and aligned
    for dim, size in enumerate(x.shape[2:], 2):
        if reflects and isinstance(size, torch.SymInt):
            # Two copies of a single pixel. A maximum would be simplified away.
            index = torch.arange(size + 1 // size, device=x.device)
            x = x.index_select(dim, index % size)
    return decomposition_table[aten.grid_sampler_2d.default](x, grid, mode, padding, aligned)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: torch.Tensor | None = None,
    scale: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's has another layout and another second result, and needs a fixed head size."""
    wide, group = opmath(query.dtype), query.shape[1] // key.shape[1]
    key, value = (x.to(wide).repeat_interleave(group, 1) for x in (key, value))
    scores = query.to(wide) @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    if is_causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    output, total = aten._safe_softmax(scores, 3) @ value, scores.logsumexp(3)
    return aten.copy(torch.empty_like(query), output), total.where(total != -torch.inf, 0)


# Those that PyTorch lacks, or has only for fixed sizes.
_OWN: Table = {
    aten._cdist_forward.default: _cdist,
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten.grid_sampler_2d.default: _grid_sampler,
    aten.masked_scatter.default: _masked_scatter,
    convolution.OPERATOR: convolution.decomposed,
    operator.OPERATOR: operator.decomposed,
}


def functional(function: Any) -> Any:
    """With no writes, for which StableHLO has no form."""
    return lambda *args, **kwargs: dispatch_functionalize(function, FunctionalTensorMode())(
        *args, **kwargs
    )


@functools.cache
def decompositions() -> Table:
    """A composite operator decomposes by itself."""
    known = {
        op: decomposition
        for op, decomposition in decomposition_table.items()
        if isinstance(op, OpOverload)
        and op.namespace == "aten"
        and not (op._schema.is_mutable or rule_for(op))
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    }
    return known | _OWN
