"""Elementwise operators."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from _lazuli.export.symbolic.arrays import (
    Array,
    array,
    broadcast,
    check_all,
    concatenate,
    elementwise,
    narrow,
    opmath,
    reshape,
    where,
)
from _lazuli.export.symbolic.function import Type
from _lazuli.export.symbolic.rules import rule

_DIRECT = {
    "acos": "chlo.acos",
    "acosh": "chlo.acosh",
    "asin": "chlo.asin",
    "asinh": "chlo.asinh",
    "atan": "chlo.atan",
    "atan2": "atan2",
    "atanh": "chlo.atanh",
    "bitwise_and": "and",
    "bitwise_not": "not",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "cos": "cosine",
    "cosh": "chlo.cosh",
    "erf": "chlo.erf",
    "erfc": "chlo.erfc",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "lgamma": "chlo.lgamma",
    "log": "log",
    "log1p": "log_plus_one",
    "maximum": "maximum",
    "minimum": "minimum",
    "mul": "multiply",
    "rsqrt": "rsqrt",
    "sin": "sine",
    "sinh": "chlo.sinh",
    "sqrt": "sqrt",
    "tan": "tan",
    "tanh": "tanh",
}
_ROUNDINGS = {"ceil": "ceil", "floor": "floor", "round.default": "round_nearest_even"}


def _pointwise(*names: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Also for the prims of those names. Operands come in the dtype that eager computes in."""

    def register(formula: Callable[..., Array]) -> Callable[..., Array]:
        @rule(*names, *(f"prims.{name}" for name in names))
        def write(out: Type, *operands: Any, **options: Any) -> Array:
            dtype = opmath(out.dtype)
            arrays = [None if x is None else array(x, dtype) for x in operands]
            return broadcast(formula(*arrays, **options), out.shape)

        return formula

    return register


def _round(name: str, x: Array) -> Array:
    return elementwise(name, x) if x.dtype.is_floating_point else x


for _name, _op in _DIRECT.items():
    _pointwise(_name)(functools.partial(elementwise, _op))
for _name, _op in _ROUNDINGS.items():
    _pointwise(_name)(functools.partial(_round, _op))

_pointwise("neg")(lambda x: elementwise("negate", x))
_pointwise("reciprocal")(lambda x: 1 / x)
_pointwise("sigmoid")(lambda x: 1 / (1 + elementwise("exponential", x * -1)))
_pointwise("relu")(lambda x: elementwise("maximum", x, 0))
_pointwise("exp2")(lambda x: elementwise("power", 2, x))
_pointwise("log2")(lambda x: elementwise("log", x) / math.log(2))
_pointwise("log10")(lambda x: elementwise("log", x) / math.log(10))
_pointwise("erfinv", "erf_inv")(lambda x: elementwise("chlo.erf_inv", x))
_pointwise("sign")(
    lambda x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
)
_pointwise("fmax")(lambda a, b: where((a > b) | b.ne(b), a, b))
_pointwise("fmin")(lambda a, b: where((a < b) | b.ne(b), a, b))
_pointwise("bitwise_left_shift", "__lshift__", "shift_left")(
    lambda a, b: elementwise("shift_left", a, b)
)


@_pointwise("bitwise_right_shift", "__rshift__", "shift_right_arithmetic")
def _shift_right(a: Array, b: Array) -> Array:
    return elementwise(f"shift_right_{'arithmetic' if a.dtype.is_signed else 'logical'}", a, b)


@_pointwise("add")
def _add(a: Array, b: Array, scale: Array | None = None, alpha: Any = 1) -> Array:
    return a + _scaled(b, scale or alpha)


@_pointwise("sub")
def _sub(a: Array, b: Array, scale: Array | None = None, alpha: Any = 1) -> Array:
    return a - _scaled(b, scale or alpha)


def _scaled(x: Array, factor: Any) -> Array:
    return x if factor == 1 else x * factor


@_pointwise("trunc")
def _trunc(x: Array) -> Array:
    return where(x < 0, _round("ceil", x), _round("floor", x))


@_pointwise("clamp")
def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    for name, bound in (("maximum", min), ("minimum", max)):
        x = x if bound is None else elementwise(name, x, array(bound, x.dtype))
    return x


def _divisor(b: Array) -> Array:
    if b.dtype.is_floating_point or b.dtype.is_complex:
        return b
    check_all(b.ne(0), "ZeroDivisionError")
    return where(b.eq(0), 1, b)  # XLA would crash in folding a constant division by 0.


_pointwise("fmod")(lambda a, b: elementwise("remainder", a, _divisor(b)))


def _truncated_remainder(a: Array, b: Array) -> tuple[Array, Array]:
    """And where it has another sign than the divisor."""
    rest = elementwise("remainder", a, b)
    return rest, rest.ne(0) & ((rest < 0) ^ (b < 0))


@_pointwise("remainder")
def _remainder(a: Array, b: Array) -> Array:
    rest, wraps = _truncated_remainder(a, _divisor(b))
    return where(wraps, rest + b, rest)


@_pointwise("floor_divide")
def _floor_divide(a: Array, b: Array) -> Array:
    b = _divisor(b)
    rest, wraps = _truncated_remainder(a, b)
    quotient = (a - rest) / b - wraps.to(a.dtype)
    if not a.dtype.is_floating_point:
        return quotient
    return where(b.eq(0), a / b, _round("round_nearest_even", quotient))


@_pointwise("div")
def _div(a: Array, b: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    quotient = a / _divisor(b)
    return _trunc(quotient) if rounding_mode == "trunc" else quotient


@rule("pow", "prims.pow")
def _pow(out: Type, base: Any, exponent: Any) -> Array:
    x = array(base, opmath(out.dtype))
    if exponent in (1, 2, 3):
        return functools.reduce(operator.mul, [x] * int(exponent))
    if exponent in (0.5, -0.5):
        return elementwise("sqrt" if exponent > 0 else "rsqrt", x)
    return elementwise("power", x, array(exponent, x.dtype))


@rule("abs", "prims.abs")
def _abs(out: Type, x: Array) -> Array:
    return elementwise("abs", x, dtype=out.dtype) if x.dtype.is_signed else x


@rule("signbit", "prims.signbit")
def _signbit(out: Type, x: Array) -> Array:
    if not x.dtype.is_floating_point:
        return x < 0
    bits = getattr(torch, f"int{8 * x.dtype.itemsize}")
    return elementwise("bitcast_convert", x, dtype=bits) < 0


def _stand_in(operand: Any) -> Any:
    """What PyTorch's promotion sees of an operand."""
    if isinstance(operand, Array):
        return torch.empty([0] * operand.rank, dtype=operand.dtype, device="meta")
    if isinstance(operand, sympy.Basic):
        return 0 if operand.is_integer else 0.0 if isinstance(operand, sympy.Expr) else False
    return operand


def _compare(method: str, out: Type, a: Any, b: Any) -> Array:
    dtype = torch.result_type(_stand_in(a), _stand_in(b))
    return getattr(array(a, dtype), method)(array(b, dtype))


def _logical(name: str, out: Type, *operands: Array) -> Array:
    return elementwise(name, *(x.to(torch.bool) for x in operands))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _method = _name if _name in ("eq", "ne") else f"__{_name}__"
    rule(_name, f"prims.{_name}")(functools.partial(_compare, _method))
for _name in ("and", "or", "xor", "not"):
    rule(f"logical_{_name}")(functools.partial(_logical, _name))


@rule("prims.isfinite")
def _isfinite(out: Type, x: Array) -> Array:
    return (x - x).eq(0)


@rule("where.self", "prims.where")
def _where(out: Type, condition: Array, a: Any, b: Any) -> Array:
    return where(condition.to(torch.bool), array(a, out.dtype), array(b, out.dtype))


@rule("prims.real")
def _real(out: Type, x: Array) -> Array:
    return elementwise("real", x, dtype=x.dtype.to_real())


@rule("prims.imag")
def _imag(out: Type, x: Array) -> Array:
    return elementwise("imag", x, dtype=x.dtype.to_real())


@rule("complex")
def _complex(out: Type, real: Array, imag: Array) -> Array:
    return elementwise("complex", real, imag, dtype=out.dtype)


@rule("_conj", "_conj_physical", "prims.conj", "prims.conj_physical")
def _conjugate(out: Type, x: Array) -> Array:
    return _complex(out, _real(out, x), _imag(out, x) * -1) if x.dtype.is_complex else x


@rule("view_as_real")
def _view_as_real(out: Type, x: Array) -> Array:
    return concatenate([reshape(part(out, x), (*x.shape, 1)) for part in (_real, _imag)], x.rank)


@rule("view_as_complex")
def _view_as_complex(out: Type, x: Array) -> Array:
    return _complex(out, *(reshape(narrow(x, out.rank, i, i + 1), out.shape) for i in (0, 1)))
