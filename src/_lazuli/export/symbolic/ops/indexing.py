"""Operators that read or write at indices."""

from collections.abc import Sequence
from typing import Any

import torch

from _lazuli.export.symbolic.arrays import (
    Array,
    array,
    broadcast,
    check_all,
    common_shape,
    full,
    gather,
    identity,
    iota,
    loop,
    move,
    narrow,
    opmath,
    reduce,
    reshape,
    scatter,
    take,
    where,
)
from _lazuli.export.symbolic.function import Type, UnsupportedError
from _lazuli.export.symbolic.rules import axis, rule

_COMBINERS = {
    None: "replace",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "multiply",
    "prod": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}
_MASKS = (torch.bool, torch.uint8)


def _at_least_1d(x: Array) -> Array:
    return reshape(x, x.shape or (1,))


def _checked(index: Array, x: Array, dim: int) -> Array:
    index = index.to(torch.int64)
    check_all((index >= 0) & (index < (x.shape[dim] if x.rank else 1)))
    return index


@rule("embedding")
def _embedding(out: Type, weight: Array, index: Array, *_: Any) -> Array:
    return take(weight, 0, _checked(index, weight, 0))


@rule("index_select")
def _index_select(out: Type, x: Array, dim: int, index: Array) -> Array:
    index = _at_least_1d(_checked(index, x, dim))
    return reshape(take(_at_least_1d(x), axis(dim, x.rank), index), out.shape)


def _along(dim: int, index: Array) -> dict[int, Array]:
    """For each element of `index`, its own place with the index in place of `dim`."""
    index = _at_least_1d(index)
    dim %= index.rank
    return {d: index if d == dim else iota(index.shape, d) for d in range(index.rank)}


@rule("gather.default")
def _gather(out: Type, x: Array, dim: int, index: Array, **_: Any) -> Array:
    return reshape(gather(_at_least_1d(x), _along(dim, _checked(index, x, dim))), out.shape)


@rule("scatter_reduce")
def _scatter_reduce(
    out: Type,
    x: Array,
    dim: int,
    index: Array,
    source: Any,
    how: str | None = None,
    include_self: bool = True,
) -> Array:
    if 0 in index.shape:
        return x
    name, places = _COMBINERS[how], _along(dim, _checked(index, x, dim))
    x = _at_least_1d(x).to(opmath(x.dtype))
    source = array(source, out.dtype)
    if source.rank:
        for d, size in enumerate(index.shape or (1,)):
            source = narrow(source, d, 0, size)
    if not include_self:
        x = scatter("replace", x, places, array(identity(name, x.dtype), x.dtype))
    result = scatter(name, x, places, source)
    if how == "mean":
        counts = full(x.shape, int(include_self), torch.int64)
        counts = scatter("add", counts, places, array(1, torch.int64))
        counts = where(counts.eq(0), 1, counts).to(x.dtype)
        quotient = result / counts
        rounded_up = quotient * counts > result
        result = quotient if x.dtype.is_floating_point else quotient - rounded_up.to(x.dtype)
    return reshape(result, out.shape)


@rule("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def _scatter(
    out: Type, x: Array, dim: int, index: Array, source: Any, reduce: str | None = None
) -> Array:
    return _scatter_reduce(out, x, dim, index, source, reduce)


rule("scatter_add.default")(lambda *arguments: _scatter_reduce(*arguments, "add"))


def _places(
    x: Array, indices: Sequence[Array | None], checked: bool = True
) -> tuple[dict[int, Array], int]:
    """The indices by dimension, and where their own dimensions go in the result."""
    places = {}
    for dim, index in enumerate(indices):
        if index is None:
            continue
        if index.dtype in _MASKS:
            raise UnsupportedError("whose mask gives a size that depends on the data")
        index = index.to(torch.int64)
        places[dim] = where(index < 0, index + x.shape[dim], index)
        if checked:
            _checked(places[dim], x, dim)
    adjacent = max(places) - min(places) == len(places) - 1
    return places, min(places) if adjacent else 0


@rule("index.Tensor")
def _index(out: Type, x: Array, indices: Sequence[Array | None], checked: bool = True) -> Array:
    places, start = _places(x, indices, checked)
    return move(gather(x, places), range(out.rank - x.rank + len(places)), start)


rule("_unsafe_index")(lambda *arguments: _index(*arguments, checked=False))


def _without_leading_ones(x: Array, rank: int) -> Array:
    return reshape(x, x.shape[max(x.rank - rank, 0) :])


@rule("index_put", "_unsafe_index_put")
def _index_put(
    out: Type, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    dim, mask = next(iter(given.items()))
    if len(given) == 1 and mask.dtype in _MASKS:
        rest = x.rank - dim - mask.rank
        # Unless all chosen places get the same values, there must be as many values as places.
        if all(size == 1 for size in values.shape[: max(values.rank - rest, 0)]):
            values = _without_leading_ones(values, rest).to(x.dtype)
            chosen = broadcast(mask.to(torch.bool), x.shape, range(dim, dim + mask.rank))
            return where(chosen, x + values if accumulate else values, x)
    places, start = _places(x, indices)
    indexed = common_shape(*(index.shape for index in places.values()))
    sizes = [size for dim, size in enumerate(x.shape) if dim not in places]
    shape = [*sizes[:start], *indexed, *sizes[start:]]
    values = broadcast(_without_leading_ones(values, len(shape)), shape)
    updates = move(values, range(start, start + len(indexed)), 0)
    return scatter("add" if accumulate else "replace", x, places, updates)


@rule("searchsorted.Tensor")
def _searchsorted(
    out: Type,
    edges: Array,
    x: Array,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    dtype, size = torch.promote_types(edges.dtype, x.dtype), edges.shape[-1]
    if size == 0:
        return full(x.shape, 0, out.dtype)
    edges, x = edges.to(dtype), x.to(dtype)
    edges = edges if sorter is None else gather(edges, _along(-1, _checked(sorter, edges, -1)))

    def halve(low: Array, high: Array) -> list[Array]:
        middle = (low + high) / 2
        edge = take(edges, 0, middle) if edges.rank == 1 else gather(edges, _along(-1, middle))
        before = (edge > x if right or side == "right" else edge >= x) | low.eq(high)
        return [where(before, low, middle + 1), where(before, middle, high)]

    bounds = [full(x.shape, bound, torch.int64) for bound in (0, size)]
    return loop(lambda low, high: reduce("maximum", low < high, range(x.rank)), halve, bounds)[0]


rule("bucketize.Tensor")(lambda out, x, edges, **options: _searchsorted(out, edges, x, **options))
