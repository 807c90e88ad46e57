"""Factories, and operators that only move elements."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from _lazuli.export.symbolic.arrays import (
    Array,
    array,
    broadcast,
    concatenate,
    elementwise,
    full,
    gather,
    iota,
    move,
    narrow,
    pad,
    permute,
    reduce,
    reshape,
    reverse,
    scatter,
    take,
)
from _lazuli.export.symbolic.function import Size, Type
from _lazuli.export.symbolic.rules import axis, rule
from _lazuli.export.symbolic.scalars import (
    FromEnd,
    depends_on_data,
    floor_div,
    larger,
    plain,
    require,
    smaller,
)
from _lazuli.tracing.assertions import BAD_INDEX


@rule("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "_local_scalar_dense")
@rule("prims.clone", "prims.convert_element_type", "prims.view_of", "prims.device_put")
def _same(out: Type, x: Any, *_: Any, **__: Any) -> Array:
    return reshape(array(x, out.dtype), out.shape)


@rule("empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "zeros")
@rule("prims.empty_strided", "prims.empty_permuted")
def _zeros(out: Type, *_: Any, **__: Any) -> Array:
    return full(out.shape, 0, out.dtype)


@rule("full", "full_like", "fill", "copy", "prims.fill")
def _full(out: Type, _: Any, value: Any, *__: Any, **___: Any) -> Array:
    return full(out.shape, value, out.dtype)


@rule("scalar_tensor", "prims.scalar_tensor")
def _scalar_tensor(out: Type, value: Any, **_: Any) -> Array:
    return array(value, out.dtype)


@rule("prims.iota")
def _iota(out: Type, length: Size, start: Any, step: Any, **_: Any) -> Array:
    return iota(out.shape) * step + start


@rule("arange.start_step")
def _arange(out: Type, start: Any, end: Any, step: Any = 1, **_: Any) -> Array:
    wide = torch.float64 if out.dtype.is_floating_point else torch.int64
    return iota(out.shape).to(wide) * step + start


@rule("view.default", "_unsafe_view", "unsqueeze")
@rule("prims.reshape", "prims.collapse_view", "prims.split_dim", "prims.squeeze")
def _reshape(out: Type, x: Array, *_: Any) -> Array:
    return reshape(x, out.shape)


@rule("view.dtype", "prims.view_of_dtype")
def _reinterpret(out: Type, x: Array, dtype: torch.dtype) -> Array:
    """With shifts, since XLA cannot refine the sizes of a bitcast that changes the width."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    narrower, wider = sorted((x.dtype.itemsize, dtype.itemsize))
    x = elementwise("bitcast_convert", x, dtype=integers[x.dtype.itemsize]).to(integers[wider])
    shifts = (iota([wider // narrower]) * (8 * narrower)).to(x.dtype)
    if dtype.itemsize < wider:
        x = elementwise("shift_right_logical", reshape(x, (*x.shape, 1)), shifts)
    elif narrower < wider:
        parts = reshape(x & (256**narrower - 1), (*out.shape, *shifts.shape))
        x = reduce("add", elementwise("shift_left", parts, shifts), [out.rank])
    x = reshape(x.to(integers[dtype.itemsize]), out.shape)
    return elementwise("bitcast_convert", x, dtype=dtype)


@rule("squeeze")
def _squeeze(out: Type, x: Array, dims: int | Sequence[int] | None = None) -> Array:
    named = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    # The result's rank would change with a dynamic size of 1.
    for size in (x.shape[dim] for dim in named if x.rank and not isinstance(x.shape[dim], int)):
        require(sympy.Ne(size, 1))
    return reshape(x, out.shape)


@rule("expand")
def _expand(out: Type, x: Array, *_: Any, **__: Any) -> Array:
    return broadcast(x, out.shape)


@rule("prims.broadcast_in_dim")
def _broadcast_in_dim(out: Type, x: Array, shape: Any, dims: Sequence[int]) -> Array:
    return broadcast(x, out.shape, dims)


@rule("repeat")
def _repeat(out: Type, x: Array, repeats: Sequence[Size]) -> Array:
    sizes = (1,) * (out.rank - x.rank) + x.shape
    tiled = [size for pair in zip(repeats, sizes, strict=True) for size in pair]
    own = range(2 * (out.rank - x.rank) + 1, 2 * out.rank, 2)
    return reshape(broadcast(x, tiled, own), out.shape)


@rule("permute", "prims.transpose")
def _permute(out: Type, x: Array, order: Sequence[int]) -> Array:
    return permute(x, [axis(dim, x.rank) for dim in order])


@rule("flip", "prims.rev")
def _flip(out: Type, x: Array, dims: Sequence[int]) -> Array:
    return reverse(x, [dim % x.rank for dim in dims]) if x.rank else x


@rule("cat.default", "prims.cat")
def _cat(out: Type, parts: Sequence[Array], dim: int = 0) -> Array:
    # Eager ignores an empty vector, whatever the rank of the others.
    kept = [part.to(out.dtype) for part in parts if part.rank == out.rank]
    return concatenate(kept, dim % out.rank)


@rule("constant_pad_nd")
def _constant_pad(out: Type, x: Array, widths: Sequence[Size], value: Any = 0) -> Array:
    return pad(x, value, widths[-2::-2], widths[::-2])


def _bound(index: Size | None, size: Size, default: Size) -> Size:
    if index is None:
        return default
    if index in (size, sys.maxsize):
        return size
    return smaller(larger(FromEnd(index, size), 0), size)


def _positions(count: Size, start: Size, step: Size) -> Array:
    return iota([count]) * step + start


@rule("slice.Tensor")
def _slice(
    out: Type, x: Array, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Array:
    dim %= x.rank
    start, end = _bound(start, x.shape[dim], 0), _bound(end, x.shape[dim], x.shape[dim])
    if depends_on_data(start) or depends_on_data(end):
        require(sympy.Eq(floor_div(larger(end - start, 0) + step - 1, step), out.shape[dim]))
        return take(x, dim, _positions(out.shape[dim], start, step))
    return narrow(x, dim, start, larger(start, end), step)


@rule("slice_scatter")
def _slice_scatter(
    out: Type, x: Array, new: Array, dim: int = 0, start: Size = 0, end: Size = None, step: Size = 1
) -> Array:
    dim %= x.rank
    size, count = x.shape[dim], new.shape[dim]
    start, end = _bound(start, size, 0), _bound(end, size, size)
    require(sympy.Eq(floor_div(larger(end - start, 0) + step - 1, step), count))
    if step != 1 or depends_on_data(start) or depends_on_data(end):
        return scatter("replace", x, {dim: _positions(count, start, step)}, move(new, [dim], 0))
    parts = narrow(x, dim, 0, start), new.to(x.dtype), narrow(x, dim, start + count, size)
    return reshape(concatenate(parts, dim), out.shape)


def _position(index: Size, size: Size) -> Size:
    position = plain(FromEnd(index, size))
    require(sympy.Ge(position, 0), BAD_INDEX)
    require(sympy.Lt(position, size), BAD_INDEX)
    return position


@rule("select.int")
def _select(out: Type, x: Array, dim: int, index: Size) -> Array:
    dim %= x.rank
    position = _position(index, x.shape[dim])
    if depends_on_data(position):
        return take(x, dim, array(position, torch.int64))
    return reshape(narrow(x, dim, position, position + 1), out.shape)


@rule("select_scatter")
def _select_scatter(out: Type, x: Array, new: Array, dim: int, index: Size) -> Array:
    dim %= x.rank
    return scatter("replace", x, {dim: array(_position(index, x.shape[dim]), torch.int64)}, new)


@rule("split_with_sizes")
def _split(out: list[Type], x: Array, sizes: Sequence[Size], dim: int = 0) -> list[Array]:
    edges = itertools.accumulate(sizes, initial=0)
    for size in sizes:
        require(sympy.Ge(size, 0))
    return [narrow(x, dim % x.rank, start, end) for start, end in itertools.pairwise(edges)]


@rule("unfold")
def _unfold(out: Type, x: Array, dim: int, size: Size, step: Size) -> Array:
    if x.rank == 0:
        return reshape(x, out.shape)
    dim %= x.rank
    require(sympy.Le(size, x.shape[dim]))
    windows = (out.shape[dim], size)
    return move(take(x, dim, iota(windows, 0) * step + iota(windows, 1)), [dim + 1], x.rank)


def _diagonal_places(x: Array, count: Size, offset: int, first: int, second: int) -> Any:
    shifts = {first % x.rank: max(-offset, 0), second % x.rank: max(offset, 0)}
    return {dim: iota([count]) + shift for dim, shift in shifts.items()}


@rule("diagonal.default")
def _diagonal(out: Type, x: Array, offset: int = 0, first: int = 0, second: int = 1) -> Array:
    count = larger(0, smaller(x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0)))
    return move(gather(x, _diagonal_places(x, count, offset, first, second)), [0], out.rank - 1)


@rule("diagonal_scatter")
def _diagonal_scatter(
    out: Type, x: Array, new: Array, offset: int = 0, first: int = 0, second: int = 1
) -> Array:
    places = _diagonal_places(x, new.shape[-1], offset, first, second)
    return scatter("replace", x, places, move(new, [new.rank - 1], 0))


@rule("as_strided", "prims.as_strided")
def _as_strided(
    out: Type, memory: Array, sizes: Sequence[Size], strides: Sequence[Size], offset: Size = None
) -> Array:
    places, last = array(offset or 0, torch.int64), offset or 0
    for dim, stride in enumerate(strides):
        places = places + iota(out.shape, dim) * stride
        last += (out.shape[dim] - 1) * stride
    require(sympy.Lt(last, memory.shape[0]))
    return take(memory, 0, places)
