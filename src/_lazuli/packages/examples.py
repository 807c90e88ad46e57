"""All examples of a model, as the packager takes them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from _lazuli import _C
from _lazuli.fx.segment import Segment
from _lazuli.packages.calls import Call
from _lazuli.packages.runs import Run, State
from _lazuli.packages.state import checked_runs
from _lazuli.tracing.trace import identity


def _names(model: Any, runs: Sequence[Run], states: Sequence[State]) -> dict[int, str]:
    """Of tensors, by their addresses."""
    names = {id(t): run.observer.name_of(t) for run in runs for t in run.held.values()}
    if isinstance(model, torch.nn.Module):
        named = itertools.chain(model.named_parameters(), model.named_buffers())
        names |= {id(tensor): name for name, tensor in named}
    return names | {id(state.tensor): state.edit.name for state in states}


def traced_examples(
    model: Any, calls: Sequence[Call]
) -> tuple[list[_C.PackageExample], list[tuple[str, torch.Tensor]]]:
    """With the name and the memory of each weight, buffer and constant that they use."""
    runs, states = checked_runs(calls)
    names = _names(model, runs, states)
    tensors = {identity(tensor): tensor for run in runs for tensor in run.held.values()}
    numbers = {key: number for number, key in enumerate(tensors)}
    examples = []
    for call, run in zip(calls, runs, strict=True):
        graph, held = run.module.graph, run.held
        results: Any = graph.output_node().args[0]
        segment = Segment([n for n in graph.nodes if n.op == "call_function"], training=False)
        template, (inputs, outputs, views), values = segment.bound(
            graph.find_nodes(op="placeholder"), results, list(held)
        )
        examples.append(
            _C.PackageExample(
                template,
                values,
                [(name, view) for (name, _), view in zip(call.inputs, inputs, strict=True)],
                list(zip(run.output_names, outputs, strict=True)),
                [
                    (numbers[identity(t)], view)
                    for t, view in zip(held.values(), views, strict=True)
                ],
                run.structure,
            )
        )
    return examples, [
        (names[id(tensor)] or "a tensor", _memory_of(tensor)) for tensor in tensors.values()
    ]


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """From its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0
    return tensor.detach().as_strided([span], [1]).cpu()
