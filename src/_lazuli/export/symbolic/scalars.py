"""Writes SymPy's expressions, and conditions on sizes, as operations on scalars.

XLA turns sizes into constants before it compiles. It can do so only with a few operations on
integers, so all that may be a size is written with those.
"""

import functools
import json
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from _lazuli.export.checks import failure
from _lazuli.export.symbolic.function import (
    Size,
    Type,
    UnsupportedError,
    Value,
    constant,
    current,
    emit,
    remembered,
)

_COMPARISONS = {"==": "EQ", "!=": "NE", "<": "LT", "<=": "LE", ">": "GT", ">=": "GE"}
_FOLDS = {"Add": "add", "Mul": "multiply", "Max": "maximum", "Min": "minimum"}
_FLOAT_FUNCTIONS = {
    "FloatTrueDiv": "divide",
    "IntTrueDiv": "divide",
    "FloatPow": "power",
    "Pow": "power",
    "Abs": "abs",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "OpaqueUnaryFn_exp": "exponential",
    "OpaqueUnaryFn_log": "log",
    "OpaqueUnaryFn_sin": "sine",
    "OpaqueUnaryFn_cos": "cosine",
    "OpaqueUnaryFn_tanh": "tanh",
}
_ROUNDINGS = {
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "TruncToInt": None,
    "RoundToInt": "round_nearest_even",
}
# A size times a float with no more bits after the point is exact in fp64.
_FINEST = 2**20


class Data(sympy.Symbol):
    """A number that is not known until the program runs, such as the result of `item()`."""


class FromEnd(sympy.Function):
    """An index into a size, where a negative one counts from the end."""

    is_integer = True

    @classmethod
    def eval(cls, index: Any, size: Any) -> Any:
        return index if index.is_nonnegative else index + size if index.is_negative else None


def plain(expr: Any) -> Any:
    """Python's own number, if the expression is one."""
    if expr in (sympy.true, sympy.false) and isinstance(expr, sympy.Basic):
        return bool(expr)
    if isinstance(expr, sympy.Number):
        return int(expr) if expr.is_Integer else float(expr)
    return expr


def floor_div(a: Size, b: Size) -> Size:
    return plain(functions.FloorDiv(a, b))


def smaller(a: Size, b: Size) -> Size:
    return plain(functions.Min(a, b))


def larger(a: Size, b: Size) -> Size:
    return plain(functions.Max(a, b))


def depends_on_data(expr: Any) -> bool:
    return isinstance(expr, sympy.Basic) and expr.has(Data)


def _op(name: str, *operands: Value) -> Value:
    return emit(name, operands, [Type((), operands[-1].dtype)])[0]


def _compare(relation: str, a: Value, b: Value) -> Value:
    direction = f"#stablehlo<comparison_direction {_COMPARISONS[relation]}>"
    return emit("compare", [a, b], [Type((), torch.bool)], comparison_direction=direction)[0]


def _integer(expr: Any) -> Value:
    return scalar(expr, torch.int64)


def _floor_div(a: Any, b: Any) -> Value:
    require(sympy.Ne(b, 0), "ZeroDivisionError")
    if not b.is_nonnegative:
        a = a * larger(-1, smaller(b, 1))
        b = larger(b, -b)
    # A divisor of 0 would crash XLA before it is reported. StableHLO rounds towards zero.
    b = larger(b, 1)
    return _op("divide", _integer(FromEnd(a, 1 - b)), _integer(b))


def _exact(expr: Any) -> Any:
    """A float expression in rationals, or None if floats might round it."""
    kind = type(expr).__name__
    if expr.is_integer:
        return expr
    if kind == "ToFloat":
        return expr.args[0]
    if expr.is_Number and expr.is_finite:
        ratio = sympy.Rational(float(expr))
        return ratio if ratio.q <= _FINEST else None
    if kind not in ("Add", "Mul"):
        return None
    terms = list(map(_exact, expr.args))
    return None if None in terms else expr.func(*terms)


def _as_ratio(expr: Any) -> tuple[Any, Any] | None:
    """One last division may round, but never across an integer."""
    divides = type(expr).__name__ in ("IntTrueDiv", "FloatTrueDiv")
    a, b = map(_exact, expr.args if divides else (expr, sympy.S.One))
    return None if a is None or b is None else (a / b).as_numer_denom()


def _as_scaled_size(kind: str, operand: Any) -> tuple[Any, Fraction] | None:
    """For `int(size * 0.7)`: the size, and the simple fraction that the float stands for."""
    factor, size = operand.as_coeff_Mul()
    if kind not in ("FloorToInt", "TruncToInt") or not 0 < factor < _FINEST:
        return None
    size, fraction = _exact(size), Fraction(float(factor)).limit_denominator(2**12)
    usable = size is not None and size.is_integer and float(fraction) == float(factor)
    return (size, fraction) if usable else None


def _scaled_size(size: Any, fraction: Fraction) -> Value:
    """Where the true product is whole, that of floats may fall just short of it."""
    require(sympy.Ge(size, 0))
    product = size * fraction.numerator
    whole = floor_div(product, fraction.denominator)
    deficit = 1 - Fraction(float(fraction)) / fraction
    if deficit <= 0:
        return _integer(whole)
    short = constant(False, torch.bool)
    for power in range(31):
        # Above this, up to the next power of 2, it lacks more than half of the last bit.
        limit = int(2**power / (deficit * 2**53))
        if limit < 2 ** (power + 1):
            within = _compare("<=", _integer(whole), _integer(2 ** (power + 1)))
            short = _op("select", _compare(">", _integer(whole), _integer(limit)), within, short)
    is_whole = _compare("==", _integer(whole * fraction.denominator), _integer(product))
    lowered = _op("select", short, _integer(whole - 1), _integer(whole))
    return _op("select", is_whole, lowered, _integer(whole))


def _rounded(kind: str, operand: Any) -> Value:
    ratio = _as_ratio(operand)
    if ratio is None and (scaled := _as_scaled_size(kind, operand)):
        return _scaled_size(*scaled)
    if ratio is None or kind == "RoundToInt":
        value, rounding = scalar(operand, torch.float64), _ROUNDINGS[kind]
        return _converted(_op(rounding, value) if rounding else value, torch.int64)
    a, b = ratio
    if kind == "FloorToInt":
        return _floor_div(a, b)
    up = _op("subtract", _integer(0), _floor_div(-a, b))
    if kind == "CeilToInt":
        return up
    return _op("select", _compare("<", _integer(a * b), _integer(0)), up, _floor_div(a, b))


def _is_foldable(expr: Any) -> bool:
    """Whether it is written without floats."""
    if isinstance(expr, sympy.Rel):
        sides = list(map(_exact, expr.args))
        return None not in sides and all(_is_foldable(t) for s in sides for t in s.as_numer_denom())
    kind = type(expr).__name__
    if kind in _ROUNDINGS:
        if scaled := _as_scaled_size(kind, expr.args[0]):
            return _is_foldable(scaled[0])
        ratio = None if kind == "RoundToInt" else _as_ratio(expr.args[0])
        return ratio is not None and all(map(_is_foldable, ratio))
    return _dtype_of(expr) != torch.float64 and all(map(_is_foldable, expr.args))


def _dtype_of(expr: Any) -> torch.dtype:
    if not isinstance(expr, sympy.Expr):
        return torch.bool
    return torch.int64 if expr.is_integer else torch.float64


def _written(expr: Any) -> Value:
    kind, args, dtype = type(expr).__name__, expr.args, _dtype_of(expr)
    if kind in _FOLDS:
        terms = [scalar(arg, dtype) for arg in args]
        return functools.reduce(functools.partial(_op, _FOLDS[kind]), terms)
    if isinstance(expr, sympy.Rel):
        if not _is_foldable(expr):
            wide = torch.int64 if all(arg.is_integer for arg in args) else torch.float64
            return _compare(expr.rel_op, *(scalar(arg, wide) for arg in args))
        offset, rest = (_exact(args[0]) - _exact(args[1])).as_numer_denom()[0].as_coeff_Add()
        # PyTorch compares sizes with the ends of int64, which would overflow.
        bound = max(min(-offset, 2**62), -(2**62))
        return _compare(expr.rel_op, _integer(rest), _integer(bound))
    if kind in ("And", "Or", "Not"):
        no, yes = constant(False, dtype), constant(True, dtype)
        result, *rest = (scalar(arg, dtype) for arg in args)
        for other in rest:
            result = _op("select", result, *((other, no) if kind == "And" else (yes, other)))
        return _op("select", result, no, yes) if kind == "Not" else result
    if kind == "Piecewise" and len(args) == 2 and args[1].cond == sympy.true:
        choices = (scalar(arg.expr, dtype) for arg in args)
        return _op("select", scalar(args[0].cond, torch.bool), *choices)
    if kind in ("FloorDiv", "CleanDiv"):
        return _floor_div(*args)
    if kind in ("Mod", "PythonMod"):
        whole = _op("multiply", _floor_div(*args), _integer(args[1]))
        return _op("subtract", _integer(args[0]), whole)
    if kind == "FromEnd":
        negative = _compare("<", _integer(args[0]), _integer(0))
        return _op("select", negative, _integer(args[0] + args[1]), _integer(args[0]))
    if kind in ("Pow", "PowByNatural") and args[1].is_Integer and args[1] > 0:
        factors = [scalar(args[0], dtype)] * int(args[1])
        return functools.reduce(functools.partial(_op, "multiply"), factors)
    if kind == "Abs" and expr.is_integer:
        return _op("maximum", _integer(args[0]), _integer(-args[0]))
    if kind in _ROUNDINGS:
        return _rounded(kind, args[0])
    if kind in ("ToFloat", "Identity"):
        return scalar(args[0], dtype)
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        nonzero = sympy.Ne(args[1], 0)
        if depends_on_data(nonzero) or _is_foldable(nonzero):
            require(nonzero, "ZeroDivisionError")
    if kind in _FLOAT_FUNCTIONS and dtype == torch.float64:
        return _op(_FLOAT_FUNCTIONS[kind], *(scalar(arg, dtype) for arg in args))
    raise UnsupportedError(f"which needs the number {expr}")


def _converted(value: Value, dtype: torch.dtype) -> Value:
    return value if value.dtype == dtype else emit("convert", [value], [Type((), dtype)])[0]


def bind(symbol: sympy.Symbol, value: Value) -> None:
    current.get().known[symbol] = _converted(value, _dtype_of(symbol))


def scalar(number: Any, dtype: torch.dtype) -> Value:
    number = plain(number)
    if not isinstance(number, sympy.Basic):
        return constant(number, dtype)
    return _converted(remembered(number, lambda: _written(number)), dtype)


def _must_be_foldable(expr: Any) -> None:
    if depends_on_data(expr):
        raise UnsupportedError("whose size depends on the data")
    if not _is_foldable(sympy.sympify(expr)):
        raise UnsupportedError(f"whose size depends on how floats round in {expr}")


def vector(sizes: Sequence[Size]) -> Value:
    def item(size: Size) -> Value:
        _must_be_foldable(size)
        return emit("reshape", [_integer(size)], [Type((1,), torch.int64)])[0]

    def write() -> Value:
        items = [remembered(("item", size), functools.partial(item, size)) for size in sizes]
        return emit("concatenate", items, [Type((len(sizes),), torch.int64)], dimension=0)[0]

    return remembered(("vector", *sizes), write)


def first_failure() -> Value:
    """The number of the first check that has failed so far, counted from 1, or 0."""
    return current.get().failed or _integer(0)


def check(holds: Value, cause: str | None = None) -> None:
    """Makes it an error to give data for which this scalar is false."""
    function, earlier = current.get(), first_failure()
    function.checks.append(failure(function.node, cause))
    own = _op("select", holds, _integer(0), _integer(len(function.checks)))
    function.failed = _op("select", _compare("==", earlier, _integer(0)), own, earlier)


def require(condition: Any, cause: str | None = None) -> None:
    """Makes it an error to give sizes or data for which this is false."""
    conditions = current.get().conditions
    if plain(condition) is True or condition in conditions:
        return
    if depends_on_data(condition):
        check(scalar(condition, torch.bool), cause or f"the program needs {condition}")
        return
    if plain(condition) is False:
        raise UnsupportedError("which reaches outside its operand")
    _must_be_foldable(condition)
    conditions[condition] = None
    symbols = sorted(condition.free_symbols, key=str)
    given = ", ".join(f"{symbol} = {{{i}}}" for i, symbol in enumerate(symbols))
    wanted = condition
    if isinstance(condition, sympy.Rel):
        wanted = f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    emit(
        "custom_call",
        [scalar(condition, torch.bool), *map(_integer, symbols)],
        [],
        call_target_name='"shape_assertion"',
        has_side_effect=True,
        error_message=json.dumps(f"the program needs {wanted}, but {given}", ensure_ascii=False),
    )
