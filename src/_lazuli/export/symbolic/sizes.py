"""A program's dynamic sizes: their names, how the inputs give them, and what they must meet."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.numbers import int_oo

from _lazuli.export.symbolic.function import Type, UnsupportedError, Value, emit
from _lazuli.export.symbolic.scalars import Data, bind, floor_div, plain, require, scalar
from _lazuli.fx.operators import SYMBOLIC

_NUMBER_TYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}
_NUMBER_TYPES |= dict(zip(SYMBOLIC, list(_NUMBER_TYPES.values()), strict=True))


def _linear(size: Any) -> tuple[Any, int, int] | None:
    """The symbol, its factor and the constant, for the only sizes that a `Dim` can describe."""
    offset, term = sympy.sympify(size).as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    return (symbol, int(factor), int(offset)) if symbol.is_Symbol else None


class Sizes:
    """PyTorch reasons as if no size were 0 or 1. Its symbols are swapped for ones that may be."""

    def __init__(self, inputs: Mapping[str, Any], ranges: Mapping[Any, Any]) -> None:
        self._symbols: dict[Any, Any] = {}
        self._translated: dict[Any, Any] = {}
        self._ranges: dict[Any, tuple[int, int | None]] = {}
        self._environment: Any = None
        dynamic: dict[str, Any] = {
            f"{name}.shape[{dim}]": size.node
            for name, tensor in inputs.items()
            for dim, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        }
        # A size that is a symbol by itself gives it the better name.
        for place, node in sorted(dynamic.items(), key=lambda item: not item[1].expr.is_Symbol):
            self._environment = node.shape_env
            linear = _linear(node.expr)
            if linear and linear[0] not in self._symbols:
                name = place if node.expr.is_Symbol else f"size_{len(self._symbols)}"
                self._add(linear[0], name, ranges)

    def _add(self, symbol: Any, unnamed: str, ranges: Mapping[Any, Any]) -> None:
        names = self._environment.source_name_to_debug_name
        given = (names.get(s.name, "") for s in self._environment.var_to_sources.get(symbol, ()))
        name = next(filter(str.isidentifier, given), None)
        bounds = ranges.get(symbol) or self._environment.var_to_range[symbol]
        # A bound of 2 that no `Dim` stated is PyTorch's own, and PyTorch does not enforce it.
        low = 0 if name is None and bounds.lower == 2 else max(int(bounds.lower), 0)
        ours = sympy.Symbol(name or unnamed, integer=True, nonnegative=True)
        self._symbols[symbol] = ours
        self._ranges[ours] = low, None if bounds.upper == int_oo else int(bounds.upper)

    def described(self) -> list[dict[str, Any]]:
        return [
            {"name": str(s), "min": low, "max": high} for s, (low, high) in self._ranges.items()
        ]

    def _translate(self, expr: Any) -> Any:
        if expr not in self._translated:
            symbols = {
                symbol: self._symbols.get(symbol) or Data(symbol.name, integer=symbol.is_integer)
                for symbol in expr.free_symbols
            }
            self._translated[expr] = plain(expr.xreplace(symbols))
        return self._translated[expr]

    def number(self, value: Any) -> Any:
        return self._translate(value.node.expr) if isinstance(value, SYMBOLIC) else value

    def type_of(self, value: Any) -> Type:
        if not isinstance(value, torch.Tensor):
            return Type((), _NUMBER_TYPES[type(value)])
        if value.layout != torch.strided or value.is_nested:
            raise UnsupportedError("which is not dense")
        shape = tuple(map(self.number, value.shape))
        if any(sympy.sympify(size).has(Data) for size in shape):
            raise UnsupportedError("whose size depends on the data")
        return Type(shape, value.dtype)

    def read(self, inputs: Mapping[str, Value]) -> None:
        """Writes the sizes from the inputs' shapes, and checks those against each other."""
        given = {}
        for name, value in inputs.items():
            for dim, size in enumerate(value.shape):
                if not isinstance(size, int):
                    actual = sympy.Symbol(f"{name}.shape[{dim}]", integer=True, nonnegative=True)
                    kind = Type((), torch.int32)
                    bind(actual, emit("get_dimension_size", [value], [kind], dimension=dim)[0])
                    given[actual] = size
        sources: dict[Any, Any] = {}
        for actual, size in given.items():
            if linear := _linear(size):
                symbol, factor, offset = linear
                sources.setdefault(symbol, floor_div(actual - offset, factor))
        for symbol, source in sources.items():
            if symbol not in given:
                bind(symbol, scalar(source, torch.int64))
                require(sympy.Ge(source, 0))
        for actual, size in given.items():
            require(sympy.Eq(actual, size))
        for symbol, (low, high) in self._ranges.items():
            require(sympy.Ge(symbol, low))
            require(high is None or sympy.Le(symbol, high))

    def guards(self) -> Sequence[Any]:
        """What tracing assumed of the sizes. Those on strides do not concern dense inputs."""
        if self._environment is None:
            return []
        guards = [guard.expr for guard in self._environment.guards]
        guards += [a.expr for a in self._environment.deferred_runtime_asserts.get(None, ())]
        return [self._translate(self._environment.replace(guard)) for guard in guards]
