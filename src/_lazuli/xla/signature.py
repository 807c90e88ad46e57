"""What a `torch.export` program takes and writes."""

from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from _lazuli.fx.operators import SYMBOLIC, value_of

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def arguments_of(program: ExportedProgram) -> tuple[dict[str, Any], dict[str, Any]]:
    """The value of each placeholder by name, and the weights among them."""
    stored = program.state_dict | program.constants
    arguments, weights = {}, {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        if spec.kind in _WEIGHTS:
            arguments[str(spec.target)] = weights[str(spec.target)] = stored[str(spec.target)]
            continue
        if spec.kind != InputKind.USER_INPUT:
            raise ValueError(f"cannot export the input {node.name}, a {spec.kind.name.lower()}")
        arguments[node.name] = value_of(node)
        if isinstance(value_of(node), SYMBOLIC):
            raise ValueError(f"cannot export {node.name}, a dynamic number; pass it as a tensor")
    return arguments, weights


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The example of each leaf of the arguments."""
    placeholders = program.graph.find_nodes(op="placeholder")
    nodes = zip(program.graph_signature.input_specs, placeholders, strict=True)
    return [value_of(node) for spec, node in nodes if spec.kind == InputKind.USER_INPUT]


def refuse_writes(program: ExportedProgram) -> None:
    """Those that a functional program declares."""
    for spec in program.graph_signature.output_specs:
        if spec.target is not None:
            raise ValueError(f"cannot export a program that writes to {spec.target}")
