"""PyTorch's DataParallel, Inductor and fake tensors, which take the device for a GPU."""

import inspect
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from _lazuli.adapters.patching import Adapter, keep, wrap
from _lazuli.versions import TORCH_RELEASES


def _any_on_device(values: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and x.device.type == "lazuli" for x in values)


def _parallel_type(find: Any) -> str | None:
    """With no device, DataParallel leaves its module where it is, and only calls it."""
    found = find()
    return None if found == "lazuli" else found


def _call_in_parallel(forward: Any, parallel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As with one GPU, the module and its inputs meet on the device, if either is there."""
    if not parallel.device_ids:
        placed = _any_on_device(parallel.parameters())
        if placed or _any_on_device(tree_leaves((args, kwargs))):
            if not placed:
                parallel.module.to("lazuli")
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("lazuli"), (args, kwargs))
    return forward(parallel, *args, **kwargs)


def _call_once_in_parallel(call: Any, module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if not _any_on_device(module.parameters()):
        return call(module, inputs, *args, **kwargs)
    given = inspect.signature(call).bind(module, inputs, *args, **kwargs).arguments
    inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return torch.nn.DataParallel(module)(*inputs, **given.get("module_kwargs") or {})


def _adapt_data_parallel(module: Any) -> None:
    # Only this module's name for it: distributed checkpoints ask too.
    find = module._get_available_device_type
    keep(mock.patch.object(module, "_get_available_device_type", lambda: _parallel_type(find)))
    wrap(module.DataParallel, "forward", _call_in_parallel)
    wrap(module, "data_parallel", _call_once_in_parallel)


def _compile(
    inductor: Any, wrapper: Any, graph: Any, inputs: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Inductor has no code generator for the device, so a plain `torch.compile` gets Lazuli's."""
    if not _any_on_device(tree_leaves([n.meta.get("example_value") for n in graph.graph.nodes])):
        return inductor(wrapper, graph, inputs, *args, **kwargs)
    # PyTorch's tracing machinery takes seconds to import.
    from _lazuli.backend import compile_graph

    return compile_graph(graph, inputs)


def _adapt_compile(module: Any) -> None:
    wrap(module._TorchCompileInductorWrapper, "__call__", _compile)


def _adapt_fake_tensors(module: Any) -> None:
    """With any device present, fake CUDA tensors ask the driver, and abort if there is none."""
    if hasattr(module, "_is_privateuse1_backend_available"):  # Older releases do not ask.
        keep(mock.patch.object(module, "_is_privateuse1_backend_available", lambda: False))


ADAPTERS = [
    Adapter(feature, module, TORCH_RELEASES, adapt)
    for feature, module, adapt in (
        ("a plain torch.compile on the device", "torch", _adapt_compile),
        ("faking CUDA tensors", "torch._subclasses.fake_tensor", _adapt_fake_tensors),
        ("DataParallel on the device", "torch.nn.parallel.data_parallel", _adapt_data_parallel),
    )
]
