"""Leaves a graph with tensors of another device, such as CUDA, exactly as Dynamo traced it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from _lazuli import _C


def other_devices(root: GraphModule, inputs: Sequence[Any]) -> list[str]:
    graphs = (module.graph for module in root.modules() if isinstance(module, GraphModule))
    values = [node.meta.get("example_value") for graph in graphs for node in graph.nodes]
    tensors = filter(torch.is_tensor, tree_leaves([*inputs, *values]))
    return sorted({tensor.device.type for tensor in tensors} - {"cpu", "lazuli"})


def untouched(module: GraphModule, devices: Sequence[str]) -> Callable[..., Any]:
    call = f"a graph with tensors on {' and '.join(devices)}"

    def run(*arguments: Any) -> Any:
        _C.count_aten_call("lazuli::other_device", call, False)
        return module(*arguments)

    return run
