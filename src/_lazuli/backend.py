"""The torch.compile backend."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock

from _lazuli.fx.assemble import assemble
from _lazuli.fx.decompositions import decompositions
from _lazuli.fx.devices import other_devices, untouched
from _lazuli.fx.draws import keeping_unused_draws, partition
from _lazuli.fx.formulas import without_formulas
from _lazuli.fx.layouts import pin_layouts
from _lazuli.fx.savable import SavableGraph
from _lazuli.fx.tangents import with_dense_tangents
from _lazuli.quantization.traced import refusing_later_writes, refusing_writes
from _lazuli.settings import read_flag
from _lazuli.versions import savable

_OPTIONS = ("freeze",)

# A child that is forked while another thread traces would hang at its first compile.
# Hooks run in reverse, so this one waits before the extension's holds that thread up.
os.register_at_fork(
    before=compile_lock.acquire,
    after_in_parent=compile_lock.release,
    after_in_child=compile_lock.release,
)


def _weight_positions() -> set[int]:
    """Which inputs of the graph being compiled are parameters and buffers."""
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return set()
    return set(context.fw_metadata.static_input_indices)


def _compile(
    module: torch.fx.GraphModule,
    _inputs: Sequence[Any],
    *,
    training: bool,
    is_forward: bool = True,
    freeze: bool = False,
) -> Callable[[list[Any]], Any]:
    weights = _weight_positions() if is_forward else set()
    if torch._functorch.config.bundled_autograd_cache:
        return SavableGraph(module, training=training, weights=weights, freeze=freeze)
    run = assemble(module, training=training, weights=weights, freeze=freeze)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph from Dynamo. `mode` and `name` are Inductor's, and change nothing here."""
    options = options or {}
    for option in options:
        if option not in _OPTIONS:
            raise ValueError(f"the lazuli backend has no option {option!r}; it has {_OPTIONS}")
    freeze = read_flag("freeze", options.get("freeze") or False)
    if devices := other_devices(module, example_inputs):
        return untouched(module, devices)
    pin_layouts(module)
    with keeping_unused_draws(), without_formulas(), with_dense_tangents(), refusing_writes():
        compiled = aot_autograd(
            inference_compiler=functools.partial(_compile, training=False, freeze=freeze),
            fw_compiler=functools.partial(_compile, training=True),
            bw_compiler=functools.partial(_compile, training=True, is_forward=False),
            partition_fn=partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )(module, example_inputs)
    return refusing_later_writes(module, savable(compiled))
