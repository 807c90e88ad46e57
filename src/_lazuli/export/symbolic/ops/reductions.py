"""Reductions, scans and sorting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from _lazuli.export.symbolic.arrays import (
    Array,
    array,
    as_array,
    broadcast,
    elementwise,
    flatten,
    iota,
    loop,
    narrow,
    opmath,
    reduce,
    region,
    reshape,
    take,
    where,
)
from _lazuli.export.symbolic.function import Size, Type, emit
from _lazuli.export.symbolic.rules import axes, axis, rule
from _lazuli.export.symbolic.scalars import require

Dims = int | Sequence[int] | None


def _reduction(name: str, out: Type, x: Array, dim: Dims = None, *_: Any, **__: Any) -> Array:
    dims = axes(dim, x.rank)
    if name in ("maximum", "minimum") and out.dtype != torch.bool:
        for d in dims:
            require(sympy.Gt(x.shape[d], 0))
    return reshape(reduce(name, x.to(out.dtype).to(opmath(out.dtype)), dims), out.shape)


def _prim_reduction(name: str, out: Type, x: Array, dims: Sequence[int], **_: Any) -> Array:
    return reduce(name, x.to(opmath(out.dtype)), dims)


for _name, _op in (("sum", "add"), ("prod", "multiply"), ("amax", "maximum"), ("amin", "minimum")):
    rule(_name)(functools.partial(_reduction, _op))
    rule(f"prims.{_name}")(functools.partial(_prim_reduction, _op))
rule("max.default")(functools.partial(_reduction, "maximum"))
rule("min.default")(functools.partial(_reduction, "minimum"))


@rule("any")
def _any(out: Type, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    dims = [] if dim == [] else axes(dim, x.rank)
    return reshape(reduce("maximum", x.to(torch.bool), dims), out.shape)


def _count(x: Array, dims: Sequence[int]) -> Size:
    return math.prod(x.shape[dim] for dim in dims)


@rule("mean")
def _mean(out: Type, x: Array, dim: Dims = None, *_: Any, **__: Any) -> Array:
    return _reduction("add", out, x, dim) / _count(x, axes(dim, x.rank))


@rule("var.correction", "prims.var")
def _var(out: Type, x: Array, dim: Dims = None, correction: Any = None, **_: Any) -> Array:
    x, dims = x.to(opmath(x.dtype)), axes(dim, x.rank)
    count = array(_count(x, dims), out.dtype if x.dtype.is_complex else x.dtype)
    centered = x - reduce("add", x, dims, keep=True) / count.to(x.dtype)
    if x.dtype.is_complex:
        centered = elementwise("abs", centered, dtype=out.dtype)
    freedom = elementwise("maximum", count - (1 if correction is None else correction), 0)
    return reshape(reduce("add", centered * centered, dims) / freedom, out.shape)


def _softmax(is_log: bool, out: Type, x: Array, dim: int, half_to_float: bool = False) -> Array:
    x, dims = x.to(opmath(x.dtype)), axes(dim, x.rank)
    shifted = x - reduce("maximum", x, dims, keep=True)
    powers = elementwise("exponential", shifted)
    total = reduce("add", powers, dims, keep=True)
    return shifted - elementwise("log", total) if is_log else powers / total


rule("_softmax")(functools.partial(_softmax, False))
rule("_log_softmax")(functools.partial(_softmax, True))


def _extreme(name: str, out: Sequence[Type], x: Array, dim: int | None, *_: Any) -> list[Array]:
    """The value and its first position. NaN beats every number."""
    if dim is None or x.rank == 0:
        x, dim = flatten(x), 0
    dim %= x.rank
    require(sympy.Gt(x.shape[dim], 0))
    best = reduce(name, x, [dim], keep=True)
    positions = where(x.eq(best) | x.ne(x), iota(x.shape, dim), x.shape[dim])
    return [reshape(y, out[0].shape) for y in (best, reduce("minimum", positions, [dim]))]


def _position_of_extreme(name: str, out: Type, x: Array, dim: int | None = None, *_: Any) -> Array:
    return _extreme(name, [out], x, dim)[1]


for _name, _op in (("max", "maximum"), ("min", "minimum")):
    rule(f"{_name}.dim")(functools.partial(_extreme, _op))
    rule(f"arg{_name}")(functools.partial(_position_of_extreme, _op))


def _scan(combine: Callable[[Array, Array], Array], x: Array, dim: int) -> Array:
    """Each pass doubles the stretch that an element has summed, so no window needs a size."""
    if x.rank == 0:
        return x
    dim %= x.rank
    positions = iota([x.shape[dim]])

    def double(reach: Array, sums: Array) -> list[Array]:
        earlier = take(sums, dim, positions - reach)
        has_earlier = broadcast(positions >= reach, x.shape, [dim])
        return [reach * 2, where(has_earlier, combine(earlier, sums), sums)]

    return loop(lambda reach, _: reach < x.shape[dim], double, [array(1, torch.int64), x])[1]


def _cumulative(name: str, out: Type, x: Array, dim: int, **_: Any) -> Array:
    return _scan(functools.partial(elementwise, name), x.to(out.dtype).to(opmath(out.dtype)), dim)


def _running_extreme(name: str, out: Sequence[Type], x: Array, dim: int) -> list[Array]:
    """The value and its last position."""
    x = reshape(x, x.shape or (1,))
    best = _scan(functools.partial(elementwise, name), x, dim)
    records = where(x.eq(best) | x.ne(x), iota(x.shape, dim % x.rank), 0)
    positions = _scan(functools.partial(elementwise, "maximum"), records, dim)
    return [reshape(y, out[0].shape) for y in (best, positions)]


rule("cumsum.default")(functools.partial(_cumulative, "add"))
rule("cumprod.default")(functools.partial(_cumulative, "multiply"))
rule("cummax.default")(functools.partial(_running_extreme, "maximum"))
rule("cummin.default")(functools.partial(_running_extreme, "minimum"))


@rule("sort.default", "sort.stable")
def _sort(
    out: Sequence[Type], x: Array, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Array]:
    if x.rank == 0:
        return [x, array(0, torch.int64)]

    def precedes(a: Array, b: Array, *_: Array) -> list[Array]:
        a, b = (b, a) if descending else (a, b)
        return [(a < b) | (a.eq(a) & b.ne(b))]

    operands = [x, iota(x.shape, dim % x.rank)]
    order = region([Type((), y.dtype) for y in operands for _ in range(2)], precedes)
    results = emit("sort", operands, operands, [order], dimension=dim % x.rank, is_stable=True)
    return list(map(as_array, results))


@rule("topk")
def _topk(
    out: Sequence[Type], x: Array, k: Size, dim: int = -1, largest: bool = True, *_: Any
) -> list[Array]:
    results = _sort(out, x, dim, largest)
    if x.rank == 0:
        return results
    require(sympy.Le(k, x.shape[dim]))
    return [narrow(y, axis(dim, x.rank), 0, k) for y in results]
