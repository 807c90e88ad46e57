"""Writes a `torch.export` program as StableHLO, with its weights. docs/xla.md has the format."""

import json
import operator
import os
import pathlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from _lazuli.fx.decompositions import decompositions, replace_prims
from _lazuli.fx.operators import aten, is_compilable, value_of
from _lazuli.fx.segment import Segment
from _lazuli.xla import pjrt

FORMAT_VERSION = 1
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def _described(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    array = tensor.detach().cpu().contiguous()
    # NumPy's format has no bfloat16.
    return (array.view(torch.uint16) if array.dtype == torch.bfloat16 else array).numpy()


def _uploaded(tensor: torch.Tensor) -> Any:
    pjrt.device()  # NumPy learns of bfloat16 from JAX.
    return pjrt.put(_bytes_of(tensor).view(_described("", tensor)["dtype"]))


def _downloaded(array: Any, entry: dict[str, Any]) -> torch.Tensor:
    tensor = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device="cpu")
    pjrt.download(array, tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor


@dataclass
class Exported:
    """The module's arguments are the weights, then the inputs."""

    text: str
    weights: dict[str, torch.Tensor]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]

    def load(self) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
        """The module, compiled by XLA, as a function of its inputs."""
        executable = pjrt.compile(self.text)
        weights = list(map(_uploaded, self.weights.values()))

        def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            given = [_described(e["name"], t) for e, t in zip(self.inputs, inputs, strict=True)]
            if given != self.inputs:
                raise ValueError(f"the program was exported for {self.inputs}, not {given}")
            arrays = executable.execute(weights + list(map(_uploaded, inputs)))
            return list(map(_downloaded, arrays, self.outputs))

        return run

    def save(self, folder: str | os.PathLike[str]) -> None:
        artifact, version = pjrt.portable_artifact(self.text)
        manifest = {
            "format_version": FORMAT_VERSION,
            "stablehlo_version": version,
            "weights": [_described(*item) for item in self.weights.items()],
            "inputs": self.inputs,
            "outputs": self.outputs,
        }
        os.makedirs(folder, exist_ok=True)
        # An earlier export in the folder stays whole until this one is.
        with tempfile.TemporaryDirectory(dir=folder) as name:
            draft = pathlib.Path(name)
            np.savez(draft / "weights.npz", *map(_bytes_of, self.weights.values()))
            (draft / "program.mlirbc").write_bytes(artifact)
            (draft / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
            for file in sorted(draft.iterdir(), reverse=True):
                file.replace(pathlib.Path(folder, file.name))


def _arguments(program: ExportedProgram) -> tuple[dict[str, Any], dict[str, Any]]:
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
        value = arguments[node.name] = value_of(node)
        if any(isinstance(size, torch.SymInt) for size in getattr(value, "shape", [value])):
            raise ValueError(f"cannot export {node.name}, whose size is dynamic; fix its size")
    return arguments, weights


def _traced(program: ExportedProgram, arguments: dict[str, Any], names: list[str]) -> GraphModule:
    """In ATen's operators, from the named tensors to the outputs, all of them dense."""

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = arguments | dict(zip(names, tensors, strict=True))
        outputs = torch.fx.Interpreter(program.graph_module).run(*given.values())
        for name, tensor in zip(names, tensors, strict=True):
            if tensor._version > 0:
                raise ValueError(f"cannot export a program that writes to {name}")
        tensors_only = (output for output in outputs if isinstance(output, torch.Tensor))
        return [output.clone(memory_format=torch.contiguous_format) for output in tensors_only]

    for spec in program.graph_signature.output_specs:
        if spec.target is not None:
            raise ValueError(f"cannot export a program that writes to {spec.target}")
    with FakeTensorMode(), torch.no_grad():
        examples = [torch.empty(arguments[n].shape, dtype=arguments[n].dtype) for n in names]
        try:
            return make_fx(run, decompositions(), tracing_mode="fake")(*examples)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise ValueError(
                f"cannot export {error.func}, which needs the data on the host"
            ) from None


def _without_assertions(module: GraphModule) -> None:
    for node in reversed(module.graph.nodes):
        if node.target in (aten._assert_tensor_metadata.default, aten._assert_async.msg):
            module.graph.erase_node(node)


def export(program: ExportedProgram) -> Exported:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, not a {type(program)}")
    arguments, weights = _arguments(program)
    inputs = [name for name, v in arguments.items() if torch.is_tensor(v) and name not in weights]
    module = _traced(program, arguments, [*weights, *inputs])
    _without_assertions(module)
    replace_prims(module.graph)

    graph = module.graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for node in calls:
        if node.target is not operator.getitem and not is_compilable(node):
            raise ValueError(f"cannot export {node.target}, which has no form in StableHLO")
    ports = list(graph.find_nodes(op="placeholder"))
    for node in graph.find_nodes(op="get_attr"):
        ports.insert(len(weights), node)
        weights[f"{node.target} (constant {len(weights)})"] = getattr(module, str(node.target))
    outputs: Any = graph.output_node().args[0]
    return Exported(
        Segment(calls, training=False).stablehlo(ports, outputs),
        weights,
        [_described(name, arguments[name]) for name in inputs],
        [_described(f"output_{i}", value_of(node)) for i, node in enumerate(outputs)],
    )
