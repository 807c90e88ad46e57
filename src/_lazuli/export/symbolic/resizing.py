"""Nearest and linear resizing, as in csrc/lower/ops/resampling.cpp.

Eager picks its formula by the sizes, which PyTorch's decompositions ignore. Here the program picks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from _lazuli.fx.operators import aten

Scales = Sequence[float | None]


def _number(x: Tensor, value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device=x.device)


def _step(old: Tensor, new: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
    """Input steps for one output step."""
    return _number(old, 1 / scale, dtype) if scale else old.to(dtype) / new.to(dtype)


def _centered(i: Tensor, step: Tensor) -> Tensor:
    """Rounded once, as by a fused multiply-add."""
    return ((i.double() + 0.5) * step.double() - 0.5).to(step.dtype)


def _nearest(exact: bool, x: Tensor, sizes: Sequence[int], scales: Scales) -> Tensor:
    # One of eager's kernels tabulates the indices first. The other rounds differently.
    planar = suggest_memory_format(x) == torch.contiguous_format
    tabulates = (_number(x, x.shape[1]) <= 3) | planar
    if len(sizes) == 2:
        tabulates = tabulates & (_number(x, sizes[0] + sizes[1]) > 128)
    dtype = torch.promote_types(x.dtype, torch.float32)
    for dim, (size, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        old, new = _number(x, x.shape[dim]), _number(x, size)
        step, short_step = (_step(old, new, scale, kind) for kind in (dtype, torch.float32))
        i = torch.arange(size, device=x.device)
        if exact:
            table = _centered(i, step).double() + 0.5
            direct = ((i.double() + 0.5) * short_step.double()).float().long()
        else:
            table = i * step
            direct = torch.where(new == 2 * old, i >> 1, (i * short_step).long())
            direct = torch.where(new == old, i, direct)
        index = torch.where(tabulates, table.float().long(), direct).minimum(old - 1)
        x = aten._unsafe_index(x, [None] * dim + [index])
    return x


def _linear(x: Tensor, sizes: Sequence[int], align_corners: bool, scales: Scales) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    for dim, (size, scale) in reversed(list(enumerate(zip(sizes, scales, strict=True), 2))):
        old, new = _number(x, x.shape[dim]), _number(x, size)
        i = torch.arange(size, device=x.device)
        if align_corners:
            position = i * _step(old - 1, (new - 1).clamp(min=1), None, y.dtype)
        else:
            position = _centered(i, _step(old, new, scale, y.dtype)).clamp(min=0)
        position = torch.where(new == old, i, position)
        left = position.long().minimum(old - 1)
        right = torch.where(new == old, i, (left + 1).minimum(old - 1))
        share = (position - left).clamp(0, 1).view(-1, *[1] * (x.dim() - dim - 1))
        low, high = (aten._unsafe_index(y, [None] * dim + [index]) for index in (left, right))
        y = low * (1 - share) + high * share
    return (y if x.is_floating_point() else y.round()).to(x.dtype)


def _overloads(name: str, resize: Callable[..., Tensor], options: int) -> dict[Any, Any]:
    """`options` counts the arguments between the sizes and the scales."""

    def default(x: Tensor, sizes: Sequence[int], *rest: Any) -> Tensor:
        scales = [*rest[options:], *[None] * len(sizes)][: len(sizes)]
        return resize(x, sizes, *rest[:options], scales)

    def vec(x: Tensor, sizes: Sequence[int] | None, *rest: Any) -> Tensor:
        sizes = upsample_compute_output_size(x.shape, sizes, rest[-1])
        return default(x, sizes, *rest[:-1], *(rest[-1] or ()))

    return {getattr(aten, name).default: default, getattr(aten, name).vec: vec}


RESIZING: dict[Any, Callable[..., Tensor]] = {}
for _rank, _prefix in enumerate(["", "bi", "tri"], 1):
    RESIZING |= _overloads(f"upsample_nearest{_rank}d", functools.partial(_nearest, False), 0)
    RESIZING |= _overloads(f"_upsample_nearest_exact{_rank}d", functools.partial(_nearest, True), 0)
    RESIZING |= _overloads(f"upsample_{_prefix}linear{_rank}d", _linear, 1)
