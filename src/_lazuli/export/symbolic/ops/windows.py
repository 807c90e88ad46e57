"""Pooling."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from _lazuli.export.symbolic.arrays import (
    Array,
    array,
    as_array,
    broadcast,
    combiner,
    full,
    identity,
    iota,
    is_fixed,
    narrow,
    op,
    opmath,
    pad,
    reduce,
    region,
    replaced,
    reshape,
    where,
)
from _lazuli.export.symbolic.function import Size, Type, UnsupportedError, emit
from _lazuli.export.symbolic.rules import rule
from _lazuli.export.symbolic.scalars import larger, require

Sizes = int | Sequence[Size]


@dataclass
class _Windows:
    """Each list has an entry for each pooled dimension."""

    counts: list[Size]
    sizes: list[Size]
    strides: list[Size]
    padding: list[Size]
    dilation: list[Size]

    def padded(self, x: Array, value: Any, lows: Sequence[Size]) -> Array:
        """To just the extent of the windows, which may end before the input or after it."""
        for i, low in enumerate(lows):
            dim = x.rank - len(lows) + i
            extent = (self.counts[i] - 1) * self.strides[i] + (self.sizes[i] - 1) * self.dilation[i]
            high = larger(extent + 1 - low - x.shape[dim], 0)
            x = pad(x, value, *(replaced([0] * x.rank, dim, width) for width in (low, high)))
            x = narrow(x, dim, 0, extent + 1)
        return x

    def shape(self, x: Array) -> tuple[Size, ...]:
        return (*x.shape[: -len(self.counts)], *self.counts)

    def attributes(self, x: Array) -> dict[str, list[int]]:
        ones = [1] * (x.rank - len(self.counts))
        return {
            "window_dimensions": ones + self.sizes,
            "window_strides": ones + self.strides,
            "window_dilations": ones + self.dilation,
        }

    def reduce(self, name: str, x: Array, lows: Sequence[Size]) -> Array:
        neutral = array(identity(name, x.dtype), x.dtype)
        operands, regions = [self.padded(x, neutral, lows), neutral], [combiner(name, x.dtype)]
        return op("reduce_window", operands, self.shape(x), None, regions, **self.attributes(x))


def _windows(rank: int, out: Type, *options: Sizes) -> _Windows:
    lists = [[option] if isinstance(option, int) else list(option) for option in options]
    sizes, strides, padding, dilation = (o * rank if len(o) == 1 else o for o in lists)
    if not is_fixed(*sizes, *strides, *dilation):
        raise UnsupportedError("whose window is dynamic; use adaptive pooling or a reduction")
    for count in out.shape[-rank:]:
        require(sympy.Gt(count, 0))
    return _Windows(list(out.shape[-rank:]), sizes, strides or sizes, padding, dilation)


def _average_pool(
    rank: int,
    out: Type,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Array:
    windows = _windows(rank, out, size, stride, padding, 1)
    sums = windows.reduce("add", x.to(opmath(x.dtype)), windows.padding)
    if divisor is not None:
        return sums / divisor
    counted = full(x.shape[-rank:], 1, sums.dtype)
    if not count_include_pad:
        return sums / windows.reduce("add", counted, windows.padding)
    return sums / windows.reduce("add", pad(counted, 1, *[windows.padding] * 2), [0] * rank)


def _candidates(x: Array, rank: int) -> tuple[list[Array], list[Array]]:
    """The values with their places in the pooled dimensions, and a pair that loses to any."""
    plane = x.shape[-rank:]
    places = broadcast(reshape(iota([math.prod(plane)]), plane), x.shape)
    lowest = array(identity("maximum", x.dtype), x.dtype)
    return [x, places], [lowest, array(math.prod(plane), torch.int64)]


def _better(a: Array, i: Array, b: Array, j: Array) -> list[Array]:
    """Eager takes the first maximum, or the last NaN."""
    first = where(a.ne(a), b.eq(b) | (i > j), (a > b) | (a.eq(b) & (i < j)))
    return [where(first, a, b), where(first, i, j)]


def _max_pool(
    rank: int,
    out: Sequence[Type],
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> list[Array]:
    windows = _windows(rank, out[0], size, stride, padding, dilation)
    inputs, losers = _candidates(x, rank)
    padded = [windows.padded(y, v, windows.padding) for y, v in zip(inputs, losers, strict=True)]
    choice = region(losers * 2, _better)
    positions = emit("reduce_window", padded + losers, out, [choice], **windows.attributes(x))[1]
    # The values are found again, so that XLA drops the slower search if no index is used.
    return [windows.reduce("maximum", x, windows.padding), as_array(positions)]


def _adaptive_windows(x: Array, dim: int, count: Size, outside: Any) -> Array:
    """`count` copies of the dimension, each with `outside` in all but its own window."""
    size = x.shape[dim]
    require(sympy.Gt(size, 0))
    windows, places = iota([count, size], 0), iota([count, size], 1)
    inside = ((places + 1) * count > windows * size) & (places * count < (windows + 1) * size)
    shape = replaced(x.shape, dim, count, size)
    each = broadcast(x, shape, [d + (d >= dim) for d in range(x.rank)])
    return where(broadcast(inside, shape, [dim, dim + 1]), each, outside)


def _adaptive_reduce(name: str, x: Array, counts: Sequence[Size]) -> Array:
    for dim, count in enumerate(counts, x.rank - len(counts)):
        x = reduce(name, _adaptive_windows(x, dim, count, identity(name, x.dtype)), [dim + 1])
    return x


def _adaptive_average_pool(out: Type, x: Array, counts: Sequence[Size]) -> Array:
    sums = _adaptive_reduce("add", x.to(opmath(x.dtype)), counts)
    return sums / _adaptive_reduce("add", full(x.shape[-len(counts) :], 1, sums.dtype), counts)


def _adaptive_max_pool(rank: int, out: Sequence[Type], x: Array, _: Any) -> list[Array]:
    counts = out[0].shape[-rank:]
    found, losers = _candidates(x, rank)
    for dim, count in enumerate(counts, x.rank - rank):
        spread = [_adaptive_windows(y, dim, count, v) for y, v in zip(found, losers, strict=True)]
        kinds = [Type(replaced(y.shape, dim, count), y.dtype) for y in found]
        choice = region(losers * 2, _better)
        results = emit("reduce", spread + losers, kinds, [choice], dimensions=[dim + 1])
        found = list(map(as_array, results))
    return found


for _rank in (2, 3):
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(_adaptive_average_pool)
    rule(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
