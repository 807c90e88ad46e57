"""Symbolic sizes: where a graph can read each one, and how to compute with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.utils._sympy.printers import PythonPrinter

from _lazuli.fx.operators import SYMBOLIC


def expression(value: Any) -> Any:
    """A SymPy expression, or a plain number if the value is one."""
    if not isinstance(value, SYMBOLIC):
        return value
    expr = value.node.expr
    if expr.free_symbols:
        return expr
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](expr)


class Symbols:
    """The sizes that are known so far in a graph that is being built."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers: dict[Any, Callable[[], Node]] = {}
        self._nodes: dict[Any, Node] = {}

    def learn(self, node: Node, value: Any) -> None:
        """Notes the sizes that can be read from a node with this example value."""
        if isinstance(value, SYMBOLIC):
            self._offer(value, lambda: node)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            for method, numbers in (("size", value.size()), ("stride", value.stride())):
                for dim, number in enumerate(numbers):
                    self._offer(number, self._reader(method, node, dim))
            self._offer(value.storage_offset(), self._reader("storage_offset", node))

    def _reader(self, method: str, *arguments: Any) -> Callable[[], Node]:
        return lambda: self._graph.call_method(method, arguments)

    def _offer(self, value: Any, reader: Callable[[], Node]) -> None:
        if isinstance(expr := expression(value), sympy.Basic):
            self._readers.setdefault(expr, reader)

    def _node(self, expr: Any) -> Node:
        if expr not in self._nodes:
            self._nodes[expr] = self._readers[expr]()
        return self._nodes[expr]

    def evaluator(self, exprs: Sequence[Any]) -> tuple[list[Node], Callable[..., list[Any]]]:
        """Nodes that give numbers, and a function from those to the values of `exprs`."""
        names: dict[Any, Any] = {}

        def in_known_terms(expr: Any) -> Any:
            unknown_inside = any(symbol not in self._readers for symbol in expr.free_symbols)
            if expr in self._readers and (expr.is_Symbol or unknown_inside):
                return names.setdefault(expr, sympy.Symbol(f"n{len(names)}", **expr.assumptions0))
            if expr.is_Symbol:
                raise RuntimeError(f"lazuli cannot tell the size {expr} from the graph's inputs")
            return expr.func(*map(in_known_terms, expr.args)) if expr.free_symbols else expr

        printer = PythonPrinter()
        texts = [printer.doprint(in_known_terms(expr)) for expr in exprs]
        source = f"lambda {', '.join(map(str, names.values()))}: [{', '.join(texts)}]"
        return [self._node(expr) for expr in names], eval(source, {"math": math, "torch": torch})

    def compute(self, value: Any) -> Any:
        """A node, or a plain number, with the value of a symbolic number."""
        expr = expression(value)
        if not isinstance(expr, sympy.Basic):
            return expr
        if expr in self._readers:
            return self._node(expr)
        nodes, evaluate = self.evaluator([expr])

        def size_arithmetic(*numbers: Any) -> Any:
            return evaluate(*numbers)[0]

        return self._graph.call_function(size_arithmetic, tuple(nodes))
