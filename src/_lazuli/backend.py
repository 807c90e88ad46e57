"""The torch.compile backend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from _lazuli.fx.assemble import assemble
from _lazuli.fx.decompositions import decompositions

_OPTIONS = ("freeze",)


def _weight_positions() -> set[int]:
    """Which inputs of the graph being compiled are parameters and buffers."""
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return set()
    return set(context.fw_metadata.static_input_indices)


def _compile(
    module: torch.fx.GraphModule, _inputs: Sequence[Any], *, training: bool, freeze: bool
) -> Callable[[list[Any]], Any]:
    run = assemble(module, training=training, frozen=_weight_positions() if freeze else set())
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph from Dynamo. `mode` is accepted for Inductor's sake, and changes nothing."""
    options = options or {}
    for name in options:
        if name not in _OPTIONS:
            raise ValueError(f"the lazuli backend has no option {name!r}; it has {_OPTIONS}")
    for_training = functools.partial(_compile, training=True, freeze=False)
    return aot_autograd(
        inference_compiler=functools.partial(
            _compile, training=False, freeze=bool(options.get("freeze"))
        ),
        fw_compiler=for_training,
        bw_compiler=for_training,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
