"""All traces of a model, as the packager takes them."""

import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch

from _lazuli import _C
from _lazuli.fx.operators import value_of
from _lazuli.fx.segment import Segment
from _lazuli.packages.bodies import Body, flattened
from _lazuli.packages.covering import Family, covering_runs
from _lazuli.packages.grids import Point
from _lazuli.packages.runs import Run, Runner, State
from _lazuli.packages.state import checked_runs
from _lazuli.tracing.trace import identity


class Traced(NamedTuple):
    families: list[_C.PackageFamily]
    rows: list[dict[Point, int]]  # Of each family's examples.
    held: list[tuple[str, torch.Tensor]]  # The name and the memory of each weight and buffer.


def _names(model: Any, runs: Sequence[Run], states: Sequence[State]) -> dict[int, str]:
    """Of tensors, by their addresses."""
    names = {id(t): run.observer.name_of(t) for run in runs for t in run.held.values()}
    if isinstance(model, torch.nn.Module):
        named = itertools.chain(model.named_parameters(), model.named_buffers())
        names |= {id(tensor): name for name, tensor in named}
    return names | {id(state.tensor): state.edit.name for state in states}


def _word(kind: type, value: Any) -> int:
    is_float = kind in (float, torch.SymFloat)
    return struct.unpack("q", struct.pack("d", value))[0] if is_float else int(value)


def _graph(body: Body, run: Run, points: list[Point], numbers: dict[Any, int]) -> _C.PackageGraph:
    segment = Segment(body.nodes, training=False)
    held = [node for node in segment.inputs if node not in body.inputs]
    template, (inputs, outputs, views), terms = segment.described(body.inputs, body.outputs, held)
    is_open = [isinstance(term, sympy.Basic) for _, term in terms]
    open_terms = list(itertools.compress(terms, is_open))
    evaluate = run.symbols.evaluator([term for _, term in open_terms])
    kinds = [kind for kind, _ in open_terms]
    return _C.PackageGraph(
        template,
        [0 if varies else _word(*term) for term, varies in zip(terms, is_open, strict=True)],
        list(itertools.compress(itertools.count(), is_open)),
        [word for point in points for word in map(_word, kinds, evaluate(*point))],
        inputs,
        outputs,
        [(numbers[identity(run.held[n])], view) for n, view in zip(held, views, strict=True)],
        [_graph(inner, run, points, numbers) for inner in body.bodies],
    )


def _require_one_result(runs: Sequence[Run]) -> None:
    def result(run: Run) -> Any:
        return run.structure, [value_of(node).dtype for node in run.body.outputs]

    for run in runs[1:]:
        if result(run) != result(runs[0]):
            places = (
                each.task.sample.grid.text_of(each.task.sample.point) for each in (runs[0], run)
            )
            raise ValueError(
                "cannot package results that differ in more than their tensors' shapes, as they do "
                f"for {' and for '.join(places)}"
            )


def _family(
    family: Family, runs: Sequence[Run], numbers: dict[Any, int]
) -> tuple[_C.PackageFamily, dict[Point, int]]:
    _require_one_result(runs)
    left, graphs = family.grid.points(), list[_C.PackageGraph]()
    graph_at: dict[Point, int] = {}
    for run in runs:
        if points := run.symbols.holding(left):
            graph_at |= dict.fromkeys(points, len(graphs))
            graphs.append(_graph(run.body, run, points, numbers))
            left = [point for point in left if point not in graph_at]
    grid = family.grid.around(list(graph_at))
    points = grid.points()
    outputs = zip(runs[0].output_names, runs[0].body.outputs, strict=True)
    described = _C.PackageFamily(
        [_C.PackageSize(*size) for size in grid.sizes],
        [[_C.PackageAxis(*axis) for axis in axes] for axes in grid.axes],
        [_C.PackageLabel(name, tensor.is_complex()) for name, tensor in family.call.inputs],
        [_C.PackageLabel(name, value_of(node).is_complex()) for name, node in outputs],
        runs[0].structure,
        graphs,
        [graph_at.get(point, -1) for point in points],
    )
    return described, {point: points.index(point) for point in family.examples}


def traced_examples(model: Any, families: Sequence[Family]) -> Traced:
    runner = Runner()
    runs = [run for family in families for run in covering_runs(family, runner)]
    runs = checked_runs(runs, runner)
    names = _names(model, runs, runner.states)
    tensors = {identity(tensor): tensor for run in runs for tensor in run.held.values()}
    numbers = {key: number for number, key in enumerate(tensors)}
    made = [
        _family(family, [run for run in runs if run.task.call is family.call], numbers)
        for family in families
    ]
    return Traced(
        [described for described, _ in made],
        [rows for _, rows in made],
        [(names[id(t)] or "a tensor", flattened(t.detach()).cpu()) for t in tensors.values()],
    )
