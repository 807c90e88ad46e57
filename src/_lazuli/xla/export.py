"""Writes a `torch.export` program as StableHLO: through Lazuli's IR, if that can hold it."""

import operator
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.export import ExportedProgram
from torch.fx import GraphModule, traceback
from torch.fx.experimental.proxy_tensor import make_fx

from _lazuli import _C
from _lazuli.fx.decompositions import decompositions, replace_prims
from _lazuli.fx.operators import aten, is_compilable, is_view, value_of
from _lazuli.fx.segment import Segment
from _lazuli.xla.checks import assertion, failure, with_preconditions
from _lazuli.xla.draws import WITHOUT_DRAWS, refuse_draws
from _lazuli.xla.exported import Exported, described
from _lazuli.xla.metadata import PlainViews, refuse_reshaped_inputs, view_copies
from _lazuli.xla.signature import arguments_of, refuse_writes
from _lazuli.xla.symbolic.program import export_symbolic, is_symbolic

_ASSERTIONS = {
    aten._assert_async.default: assertion,
    aten._assert_async.msg: assertion,
    aten._assert_tensor_metadata.default: lambda *_, **__: None,
}


def _traced(
    program: ExportedProgram, arguments: dict[str, Any], names: list[str], results: list[Any]
) -> GraphModule:
    """In ATen's operators, from the named tensors to the outputs, all of them dense."""
    interpreter = torch.fx.Interpreter(program.graph_module)
    interpreter.extra_traceback = False

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = arguments | dict(zip(names, tensors, strict=True))
        with PlainViews():
            outputs = interpreter.run(*given.values())
        for name, tensor in zip(names, tensors, strict=True):
            if tensor._version > 0:
                raise ValueError(f"cannot export a program that writes to {name}")
        results.extend(outputs)
        tensors_only = (output for output in outputs if isinstance(output, torch.Tensor))
        return [output.clone(memory_format=torch.contiguous_format) for output in tensors_only]

    with FakeTensorMode(), torch.no_grad(), traceback.preserve_node_meta():
        examples = [torch.empty(arguments[n].shape, dtype=arguments[n].dtype) for n in names]
        table = with_preconditions(decompositions()) | view_copies() | WITHOUT_DRAWS | _ASSERTIONS
        return make_fx(run, table, tracing_mode="fake")(*examples)


def _through_ir(program: ExportedProgram) -> Exported | None:
    """None if it has an operator that only ATen runs, or that reads the data on the host."""
    arguments, weights = arguments_of(program)
    inputs = [name for name, v in arguments.items() if torch.is_tensor(v) and name not in weights]
    results: list[Any] = []
    try:
        module = _traced(program, arguments, [*weights, *inputs], results)
    except (DataDependentOutputException, DynamicOutputShapeException):
        return None
    refuse_draws(module)
    replace_prims(module.graph)

    graph = module.graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if not all(node.target is operator.getitem or is_compilable(node) for node in calls):
        return None
    ports = list(graph.find_nodes(op="placeholder"))
    for node in graph.find_nodes(op="get_attr"):
        ports.insert(len(weights), node)
        weights[f"{node.target} (constant {len(weights)})"] = getattr(module, str(node.target))
    outputs: Any = graph.output_node().args[0]
    try:
        template, views, values = Segment(calls, training=False).bound(ports, outputs)
        text, origins = _C.export_stablehlo(template, views[0], views[1], values)
    except ValueError:
        return None
    traced = [
        node for node in calls if not (node.target is operator.getitem or is_view(node.target))
    ]
    return Exported(
        text,
        weights,
        [described(name, arguments[name]) for name in inputs],
        [described(f"output_{i}", value_of(node)) for i, node in enumerate(outputs)],
        results,
        [failure(traced[origin]) for origin in origins],
    )


def export(program: ExportedProgram) -> Exported:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, not a {type(program)}")
    refuse_writes(program)
    refuse_reshaped_inputs(program)
    refuse_draws(program.graph_module)
    exported = None if is_symbolic(program) else _through_ir(program)
    return exported or export_symbolic(program)
