"""Cuts the bodies of branches and loops out of a trace, and gives each routine what those use."""

import dataclasses
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from _lazuli.fx.operators import SYMBOLIC, aten, value_of
from _lazuli.observe.places import at, place_in
from _lazuli.tracing.routines import BEGIN_BODY, END_BODY, ROUTINE

_BODIES_OF_A_ROUTINE = 2


@dataclasses.dataclass
class Body:
    inputs: list[Node]
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Node] = dataclasses.field(default_factory=list)
    bodies: list["Body"] = dataclasses.field(default_factory=list)

    def captured(self) -> Iterator[Node]:
        """The tensors that it takes from outside."""
        own = {*self.inputs, *self.nodes}
        for node in self.nodes:
            for source in node.all_input_nodes:
                if source not in own and isinstance(value_of(source), torch.Tensor):
                    yield source


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory, from its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0
    flat = tensor.as_strided([span], [1])
    return torch.view_as_real(flat) if flat.is_complex() else flat


def _complete(routine: Node, outer: Body, constants: Container[Node]) -> None:
    """Its bodies see what they capture in the layout that it has outside."""
    bodies = outer.bodies[-_BODIES_OF_A_ROUTINE:]
    captured = [n for n in {n: None for b in bodies for n in b.captured()} if n not in constants]
    views = []
    for source in captured:
        with routine.graph.inserting_before(routine):
            views.append(routine.graph.call_function(aten.alias.default, (source,)))
        with value_of(source).fake_mode:
            views[-1].meta["val"] = flattened(value_of(source))
    for body in bodies:
        body.inputs += captured
    outer.nodes += views
    operands: Any = routine.args[1]
    routine.update_arg(1, [*operands, *views])
    routine.update_arg(4, list(range(len(outer.bodies)))[-_BODIES_OF_A_ROUTINE:])


def is_arithmetic(node: Node) -> bool:
    """On sizes. Those who use its result find that as an expression."""
    return isinstance(value_of(node), (*SYMBOLIC, int, float))


def cut_into_bodies(graph: Graph, constants: Container[Node]) -> Body:
    """A body reads the `constants`, which nothing writes, as the model does: packed."""
    stack = [Body(list(graph.find_nodes(op="placeholder")))]
    for node in list(graph.nodes):
        arguments: Any = node.args
        if node.target is BEGIN_BODY:
            stack.append(Body(list(arguments[0])))
        elif node.target is END_BODY or node.op == "output":
            stack[-1].outputs = list(arguments[0])
            if node.op != "output":
                body = stack.pop()
                stack[-1].bodies.append(body)
        elif node.op == "call_function" and not is_arithmetic(node):
            if node.target is ROUTINE and arguments[2] in ("cond", "while_loop"):
                _complete(node, stack[-1], constants)
            stack[-1].nodes.append(node)
    for node in stack[0].captured():
        if node.op != "get_attr":
            raise ValueError(
                "cannot package a branch or a loop that writes to a tensor from outside, or leaves "
                f"one there{at(place_in(node.stack_trace))}: have it return a new one"
            )
    return stack[0]
