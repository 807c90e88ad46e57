"""Writes a program of fixed sizes through Lazuli's IR, with the lowerings of the device."""

import operator
from typing import Any

import torch

from _lazuli import _C
from _lazuli.export.checks import failure
from _lazuli.export.exported import Exported, described
from _lazuli.export.source import Source
from _lazuli.fx.operators import is_view, value_of
from _lazuli.fx.segment import Segment
from _lazuli.tracing.trace import trace_for_ir


def export_fixed(source: Source) -> Exported:
    """It raises `ValueError` for what the IR cannot hold."""
    # A size that torch.export has specialized is still a SymInt.
    examples = {
        name: torch.empty((), dtype=x.dtype).expand(list(map(int, x.shape)))
        for name, x in source.examples.items()
    }
    module, constants = trace_for_ir(source, list(examples.values()))
    weights, ports = dict(source.weights), list(module.graph.find_nodes(op="placeholder"))
    for node, constant in constants.items():
        ports.insert(len(weights), node)
        weights[f"{node.target} (constant {len(weights)})"] = constant
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    outputs: Any = module.graph.output_node().args[0]
    template, views, values = Segment(calls, training=False).bound(ports, outputs)
    text, origins = _C.export_stablehlo(template, views[0], views[1], values)
    traced = [n for n in calls if not (n.target is operator.getitem or is_view(n.target))]
    return Exported(
        text,
        weights,
        [described(name, examples[name]) for name in source.inputs],
        [described(f"output_{i}", value_of(node)) for i, node in enumerate(outputs)],
        source.results,
        [failure(traced[origin]) for origin in origins],
    )
