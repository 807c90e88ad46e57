"""Looks for each group's scale and offset of least weighted squared error, with no data."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from _lazuli.quantization.words import CODES, pack, shape_of

# Each chunk is read dozens of times, so it should stay in cache with a few temporaries.
_CHUNK_WEIGHTS = 1 << 17
# What the codes may span, as parts of a group's range. With 4 bits it pays to clip the ends.
_SPANS = {4: (1.02, 0.96, 0.9), 8: tuple(1 + i / 128 for i in range(8))}
_FITS = 2
# A column may be small because it is of no use, so it must not take over its groups.
_IMPORTANCE = (0.1, 100.0)
_TINY = torch.finfo(torch.float32).tiny


Map = Callable[[Callable[[slice], Any], Iterable[slice]], Iterable[Any]]


def _chunks(matrix: Tensor) -> list[slice]:
    rows = max(1, _CHUNK_WEIGHTS // matrix.shape[1])
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]


def largest_magnitude(matrix: Tensor, map: Map = map) -> float:
    """NaN if it holds one."""
    return float(
        torch.stack(list(map(lambda part: matrix[part].abs().max(), _chunks(matrix)))).max()
    )


def importance_of_columns(matrix: Tensor, map: Map = map) -> Tensor:
    """A guess at the mean square of each input, relative to the usual one.

    Trained models have a few inputs that are far larger than the rest, and meet them with small
    weights. Those are the weights that a group's steps would otherwise serve worst.
    """

    def squares_of(part: slice) -> Tensor:
        return torch.nn.functional.normalize(matrix[part].float(), dim=1).square().sum(0)

    squares = functools.reduce(torch.add, map(squares_of, _chunks(matrix)))
    # A few rows say nothing about a column, so each gets four more of the usual size.
    squares += squares.median() * 4 / len(matrix)
    guess = (squares.median() / squares).square().clamp(*_IMPORTANCE)
    return torch.where(guess.isnan(), 1, guess)


def _rounded(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def _total(groups: Tensor) -> Tensor:
    return groups.sum(-1, keepdim=True)


def _center_and_radius(groups: Tensor) -> tuple[Tensor, Tensor]:
    low, high = groups.amin(-1, keepdim=True) / 2, groups.amax(-1, keepdim=True) / 2
    return high + low, high - low


def _where(better: Tensor, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    return [torch.where(better, *pair) for pair in zip(new, old, strict=True)]


def _for_4_bits(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """From a few starts, it takes turns to round, and to fit a line through the codes."""
    top = CODES[4][1]
    center, radius = _center_and_radius(groups)
    groups = (groups - center) / radius.clamp(min=_TINY)  # No square can overflow.
    mean = _total(groups * importance)
    centered = (groups - mean) * importance
    best = [torch.full_like(mean, -1), torch.full_like(mean, 2 / top), (mean + 1) * (top / 2)]
    for span in _SPANS[4]:
        step, offset = torch.full_like(mean, 2 * span / top), torch.full_like(mean, -span)
        for _ in range(_FITS):
            codes = (groups - offset).div_(step).round_().clamp_(0, top)
            weighted = codes * importance
            mean_code = _total(weighted)
            variance = _total(weighted.mul_(codes)) - mean_code.square()
            covariance = _total(codes.mul_(centered))
            step = covariance / variance
            offset = mean - step * mean_code
        explained = covariance * step
        # A group of equal weights has no fit, and NaN is never better.
        better = (explained > best[0]) & (step > 0) & (step < 2)
        best = _where(better, (explained, step, mean_code), best)
    scales = _rounded(best[1] * radius)
    return scales, _rounded(center + mean * radius - scales * best[2])


def _for_8_bits(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """bfloat16 is too coarse for the slope of a fitted line, so it tries neighbouring scales."""
    exact_center, radius = _center_and_radius(groups)
    center = _rounded(exact_center)
    least = (radius + (exact_center - center).abs()) / (CODES[8][1] + 0.5)
    groups = groups - center
    best = [torch.full_like(least, torch.inf), least, center]
    for span in _SPANS[8]:
        scales = _rounded(least * span)
        errors = groups / scales.clamp(min=_TINY)
        errors -= errors.round().clamp_(*CODES[8])
        weighted = errors * importance
        mean = _total(weighted)
        loss = (_total(weighted.mul_(errors)) - mean.square()) * span**2
        best = _where(loss < best[0], (loss, scales, center + mean * scales), best)
    return best[1], _rounded(best[2])


def search(
    matrix: Tensor, bits: int, group_size: int, importance: Tensor | None = None, map: Map = map
) -> Tensor:
    """The words of a finite matrix on the CPU."""
    columns = matrix.shape[1]
    padding = (0, -columns % group_size)
    if importance is None:
        importance = matrix.new_ones(columns, dtype=torch.float32)
    importance = torch.nn.functional.pad(importance, padding).view(-1, group_size)
    importance = importance / importance.sum(-1, keepdim=True)
    words = matrix.new_empty((len(matrix), *shape_of(columns, bits, group_size)), dtype=torch.int32)

    def fill(part: slice) -> None:
        rows = matrix[part].float().contiguous()
        if padding[1]:
            rows = torch.nn.functional.pad(rows, padding, mode="replicate")
        groups = rows.unflatten(1, (-1, group_size))
        scales, offsets = (_for_8_bits if bits == 8 else _for_4_bits)(groups, importance)
        codes = (groups - offsets).div_(scales.clamp(min=_TINY)).round_().clamp_(*CODES[bits])
        words[part] = pack(codes, scales[..., 0], offsets[..., 0], bits)

    list(map(fill, _chunks(matrix)))
    return words
