"""The sizes of one trace, as symbols, and the points of a grid for which that trace holds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from _lazuli.packages.grids import Grid, Point


class Sample(NamedTuple):
    """Where a model is traced."""

    grid: Grid
    point: Point
    is_symbolic: bool = True


class Symbols:
    """PyTorch reasons as if no size were 0 or 1, so those stay numbers."""

    def __init__(self, sample: Sample) -> None:
        self._names = [sympy.Symbol(f"n{i}", integer=True) for i in range(len(sample.point))]
        self._renamed: dict[Any, Any] = {}
        self._fixed: list[Any] = []
        self.environment: Any = None
        values: list[Any] = []
        for name, size, value in zip(self._names, sample.grid.sizes, sample.point, strict=True):
            if sample.is_symbolic and value > 1 and size.max > max(size.min, 2):
                values.append(self._symbol(name, value, max(size.min, 2), size.max))
            else:
                values.append(value)
                self._fixed.append(sympy.Eq(name, value))
        self.shapes = sample.grid.shapes_at(values)

    def _symbol(self, name: Any, value: int, least: int, most: int) -> Any:
        env = self.environment = self.environment or ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
        )
        source = LocalSource(str(name))
        symbol = env.create_symbol(value, source, DimDynamic.DYNAMIC)
        env.constrain_symbol_range(symbol, least, most)
        self._renamed[symbol] = name
        return env.create_symintnode(symbol, hint=value, source=source)

    def guards(self) -> list[Any]:
        """All that the trace has assumed, in the order in which it did."""
        if (env := self.environment) is None:
            return self._fixed
        assumed = []
        for symbol in self._renamed:
            bounds = env.var_to_range[symbol]
            assumed += [
                sympy.Ge(symbol, bounds.lower, evaluate=False),
                sympy.Le(symbol, bounds.upper, evaluate=False),
            ]
        assumed += [guard.expr for guard in env.guards]
        assumed += [each.expr for each in env.deferred_runtime_asserts.get(None, ())]
        assumed += [sympy.Eq(*pair, evaluate=False) for pair in env.replacements.items()]
        return [*self._fixed, *assumed]

    def holding(self, points: Sequence[Point]) -> list[Point]:
        texts = [f"({text})" for text in self._texts(self.guards())]
        holds = self._function(" and ".join(dict.fromkeys(texts)) or "True")
        return [point for point in points if holds(*point)]

    def evaluator(self, exprs: Sequence[Any]) -> Callable[..., list[Any]]:
        """From a point's sizes to the values of expressions in this trace's symbols."""
        return self._function(f"[{', '.join(self._texts(exprs))}]")

    def last_decision(self) -> str:
        """The last guard that left a size one value, or else the last of all, with its line."""
        guards = self.environment.guards if self.environment else []
        guards = [guard for guard in guards if guard.expr.is_Equality] or guards
        return str(guards[-1].sloc.framework_loc) if guards else ""

    def _texts(self, exprs: Sequence[Any]) -> list[str]:
        return [PythonPrinter().doprint(expr) for expr in exprs]

    def _function(self, body: str) -> Callable[..., Any]:
        """A symbol goes by PyTorch's name for it, and a fixed size by ours."""
        own = {name: symbol for symbol, name in self._renamed.items()}
        parameters = ", ".join(str(own.get(name, name)) for name in self._names)
        return eval(f"lambda {parameters}: {body}", {"math": math, "torch": torch})
