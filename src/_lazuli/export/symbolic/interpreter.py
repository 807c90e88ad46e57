"""Writes an FX graph of decomposed operators, with its branches and loops."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from _lazuli.export.checks import operator_of
from _lazuli.export.symbolic.arrays import (
    Array,
    array,
    as_array,
    check_all,
    flatten,
    full,
    loop,
    others,
    permute,
    region,
    reshape,
)
from _lazuli.export.symbolic.function import Type, UnsupportedError, current, emit, literal
from _lazuli.export.symbolic.rules import rule_for
from _lazuli.export.symbolic.scalars import Data, bind, first_failure, require
from _lazuli.export.symbolic.sizes import Sizes
from _lazuli.fx.operators import SYMBOLIC, aten, value_of
from _lazuli.fx.symbols import expression

_COND = torch.ops.higher_order.cond
_WHILE_LOOP = torch.ops.higher_order.while_loop
_RANGES = (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
_MAY_ASSERT = (aten._assert_scalar.default, *_RANGES, _COND, _WHILE_LOOP)
_STRIDED = (aten.as_strided, torch.ops.prims.as_strided)


def _conformed(value: Any, kind: Type) -> Array:
    """PyTorch may have simplified a size in a way that is wrong for some inputs."""
    result = array(value, kind.dtype)
    for ours, theirs in zip(result.shape, kind.shape, strict=True):
        if ours != theirs:
            assert not (isinstance(ours, int) and isinstance(theirs, int)), (result, kind)
            require(sympy.Eq(ours, theirs))
    if result.spelling == kind.spelling:
        return Array(kind.shape, kind.dtype, result.name)
    return reshape(result, kind.shape)


def _in_memory_order(x: Array, example: torch.Tensor) -> Array:
    """An array has no layout, so this follows eager's, for a tensor that has no gaps."""
    strides, sizes = (
        [sympy.sympify(expression(n)) for n in ns] for ns in (example.stride(), example.shape)
    )
    order = [dim for dim, size in enumerate(sizes) if size == 1]
    span = sympy.S.One
    for _ in sizes:
        for dim in others(x.rank, order):
            if sympy.expand(strides[dim] - span) == 0:
                order.insert(0, dim)
                span *= sizes[dim]
    if len(order) < x.rank or expression(example.storage_offset()) != 0:
        raise UnsupportedError("on a tensor that is only part of its storage")
    return flatten(permute(x, order))


def _needed(graph: Graph) -> set[Node]:
    """The nodes that a result or an assertion depends on."""
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        asserts = node.target in _MAY_ASSERT or "assertion" in node.meta.get("custom", {})
        if node.op == "output" or asserts or not needed.isdisjoint(node.users):
            needed.add(node)
    return needed


class Interpreter:
    """A tensor's value is an `Array`, and a number's is Python's own or a SymPy expression."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes

    def run(self, module: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        placeholders = module.graph.find_nodes(op="placeholder")
        values = dict(zip(placeholders, arguments, strict=True))
        needed = _needed(module.graph)
        # The others are written only for their checks, as on an index, and only if they can be.
        for node in module.graph.nodes:
            if not all(source in values for source in node.all_input_nodes):
                continue
            current.get().node = node
            try:
                if node.op == "get_attr":
                    found = operator.attrgetter(node.target)(module)
                    values[node] = as_array(literal(found)) if torch.is_tensor(found) else found
                elif node.op == "call_function":
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = self._call(node, args, kwargs)
                if node.op != "output" and isinstance(value_of(node), SYMBOLIC):
                    values[node] = self._number(value_of(node), values[node])
            except UnsupportedError as error:
                if node not in needed:
                    continue
                through = f" (through {node.target})" * (operator_of(node) != str(node.target))
                raise ValueError(f"cannot export {operator_of(node)}{through}, {error}") from None
        return tree_leaves(map_arg(module.graph.output_node().args[0], values.__getitem__))

    def _number(self, example: Any, computed: Any) -> Any:
        """A number that comes from the data has a new symbol, or `symbol == 1` if it is a bool."""
        expr = self._sizes.number(example)
        if not isinstance(computed, Array):
            return expr
        symbol = expr.lhs if isinstance(expr, sympy.Eq) else expr
        if isinstance(symbol, Data) and symbol not in current.get().known:
            bind(symbol, computed)
        else:  # PyTorch has put an equal number in its place, and trusts an assertion for that.
            check_all(computed.eq(expr), f"the program needs a number from its data to be {expr}")
        return expr

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        example = value_of(node)
        if target is operator.getitem:
            return args[0][args[1]]
        if target is aten._assert_scalar.default:
            return require(*args)
        if target in _RANGES:
            low, high = kwargs.get("min"), kwargs.get("max")
            low = low or 0 if target is _RANGES[1] else low
            require(low is None or sympy.Ge(args[0], low))
            return require(high is None or sympy.Le(args[0], high))
        if target is _COND:
            return self._cond(list(map(self._sizes.type_of, tree_leaves(example))), *args)
        if target is _WHILE_LOOP:
            return self._while_loop(list(map(self._sizes.type_of, tree_leaves(example))), *args)
        rule = rule_for(target)
        if (
            isinstance(example, (*SYMBOLIC, int, float))
            and target is not aten._local_scalar_dense.default
        ):
            return self._sizes.number(example)
        several = isinstance(example, list | tuple)
        kinds = [self._sizes.type_of(v) for v in tree_leaves(example) if v is not None]
        if rule is None:
            raise UnsupportedError("which has no form in StableHLO")
        if target.overloadpacket in _STRIDED:
            args = (_in_memory_order(args[0], value_of(node.args[0])), *args[1:])
        # XLA refuses some operations on empty arrays that eager allows.
        if all(0 in kind.shape for kind in kinds):
            results = [full(kind.shape, 0, kind.dtype) for kind in kinds]
        else:
            results = rule(kinds, *args, **kwargs) if several else [rule(*kinds, *args, **kwargs)]
        results = [_conformed(*pair) for pair in zip(results, kinds, strict=True)]
        return results if several else results[0]

    def _results(self, module: GraphModule, arguments: Any, kinds: Sequence[Type]) -> list[Array]:
        results = zip(self.run(module, arguments), kinds, strict=True)
        return [_conformed(*pair) for pair in results]

    def _cond(
        self, kinds: list[Type], test: Any, then: GraphModule, otherwise: GraphModule, operands: Any
    ) -> list[Array]:
        def branch(module: GraphModule) -> str:
            return region(
                [], lambda: [*self._results(module, operands, kinds), as_array(first_failure())]
            )

        chosen = reshape(array(test, torch.bool), ())
        types = [*kinds, first_failure()]
        *results, failed = emit("if", [chosen], types, [branch(then), branch(otherwise)])
        current.get().failed = failed
        return list(map(as_array, results))

    def _while_loop(
        self, kinds: list[Type], test: GraphModule, body: GraphModule, start: Any, operands: Any
    ) -> list[Array]:
        def tested(state: Sequence[Array]) -> list[Array]:
            """The test runs in the body, since only that can report a failed check."""
            goes_on = reshape(array(self.run(test, [*state, *operands])[0], torch.bool), ())
            failed = as_array(first_failure())
            return [goes_on & failed.eq(0), failed, *state]

        def step(_: Array, failed: Array, *state: Array) -> list[Array]:
            current.get().failed = failed
            return tested(self._results(body, [*state, *operands], kinds))

        first = tested([_conformed(*pair) for pair in zip(start, kinds, strict=True)])
        _, current.get().failed, *results = loop(lambda goes_on, *_: goes_on, step, first)
        return results
