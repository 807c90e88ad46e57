"""Matmuls, convolutions and Fourier transforms."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy

from _lazuli.export.symbolic.arrays import (
    PRECISION,
    Array,
    broadcast,
    is_fixed,
    matmul,
    move,
    narrow,
    op,
    opmath,
    pad,
    permute,
    replaced,
    reshape,
    reverse,
)
from _lazuli.export.symbolic.function import Size, Type, UnsupportedError
from _lazuli.export.symbolic.rules import rule
from _lazuli.export.symbolic.scalars import floor_div, require


@rule("mm.default", "bmm.default")
def _matmul(out: Type, a: Array, b: Array) -> Array:
    return matmul(a, b)


@rule("addmm.default", "baddbmm.default")
def _addmm(out: Type, bias: Array, a: Array, b: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    product = matmul(a, b)
    product = product if alpha == 1 else product * alpha
    if beta == 0:
        return product
    bias = bias.to(product.dtype)
    return product + (bias if beta == 1 else bias * beta)


def _for_gradient(weight: Array, groups: int) -> Array:
    """A transposed convolution's weight, as that of the plain one on the spread input."""
    inputs, outputs, *window = weight.shape
    grouped = reshape(weight, [groups, floor_div(inputs, groups), outputs, *window])
    swapped = permute(grouped, [0, 2, 1, *range(3, grouped.rank)])
    turned = reshape(swapped, [groups * outputs, floor_div(inputs, groups), *window])
    return reverse(turned, range(2, weight.rank))


@rule("convolution")
def _convolution(
    out: Type,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: int,
) -> Array:
    if not is_fixed(*stride, *dilation, groups):
        raise UnsupportedError("whose stride, dilation or number of groups is dynamic")
    count = x.rank - 2
    stride, padding, dilation, output_padding = (
        list(sizes) * (count // len(sizes)) for sizes in (stride, padding, dilation, output_padding)
    )
    reaches = [(size - 1) * gap for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    lows, highs, spread = padding, padding, [1] * count
    if transposed:
        weight = _for_gradient(weight, groups)
        lows = [reach - width for reach, width in zip(reaches, padding, strict=True)]
        highs = [low + extra for low, extra in zip(lows, output_padding, strict=True)]
        stride, spread = spread, stride
    if not is_fixed(*lows, *highs):
        x = pad(x, 0, lows, highs, [step - 1 for step in spread])
        lows, highs, spread = [0] * count, [0] * count, [1] * count
    for size in out.shape[2:]:
        require(sympy.Gt(size, 0))
    space = ", ".join(map(str, range(count)))
    widths = [list(pair) for pair in zip(lows, highs, strict=True)]
    result = op(
        "convolution",
        [x, weight],
        out.shape,
        opmath(x.dtype),
        dimension_numbers=f"#stablehlo.conv<[b, f, {space}]x[o, i, {space}]->[b, f, {space}]>",
        window_strides=stride,
        padding=f"dense<{widths}> : tensor<{count}x2xi64>",
        lhs_dilation=spread,
        rhs_dilation=dilation,
        feature_group_count=groups,
        batch_group_count=1,
        precision_config=PRECISION,
    )
    return result if bias is None else result + broadcast(bias.to(result.dtype), out.shape, [1])


def _transform(kind: str, x: Array, dim: int, length: Size) -> Array:
    """Along one dimension. StableHLO's inverse divides by the length."""
    if not is_fixed(length):
        raise UnsupportedError("whose length is dynamic")
    dtype = x.dtype.to_real() if kind == "IRFFT" else x.dtype.to_complex()
    x = move(x, [dim], x.rank - 1)
    shape = replaced(x.shape, x.rank - 1, length // 2 + 1 if kind == "RFFT" else length)
    y = op("fft", [x], shape, dtype, fft_type=f"#stablehlo<fft_type {kind}>", fft_length=[length])
    return move(y, [x.rank - 1], dim)


def _complex_transforms(kind: str, x: Array, dims: Sequence[int]) -> Array:
    return functools.reduce(lambda y, dim: _transform(kind, y, dim, y.shape[dim]), dims, x)


def _normalized(x: Array, lengths: Sequence[int], mode: int, inverse: bool) -> Array:
    """Eager divides by 1, by the root of the length or by the length."""
    return x * float(math.prod(lengths)) ** (inverse - mode / 2)


@rule("_fft_c2c")
def _fft_c2c(out: Type, x: Array, dims: Sequence[int], mode: int, forward: bool) -> Array:
    y = _complex_transforms("FFT" if forward else "IFFT", x, dims)
    return _normalized(y, [x.shape[dim] for dim in dims], mode, not forward)


@rule("_fft_r2c")
def _fft_r2c(out: Type, x: Array, dims: Sequence[int], mode: int, onesided: bool) -> Array:
    if not onesided:
        return _fft_c2c(out, x.to(out.dtype), dims, mode, True)
    y = _complex_transforms("FFT", _transform("RFFT", x, dims[-1], x.shape[dims[-1]]), dims[:-1])
    return _normalized(y, [x.shape[dim] for dim in dims], mode, False)


@rule("_fft_c2r")
def _fft_c2r(out: Type, x: Array, dims: Sequence[int], mode: int, length: Size) -> Array:
    x = narrow(x, dims[-1], 0, floor_div(length, 2) + 1)
    y = _transform("IRFFT", _complex_transforms("IFFT", x, dims[:-1]), dims[-1], length)
    return _normalized(y, [y.shape[dim] for dim in dims], mode, True)
