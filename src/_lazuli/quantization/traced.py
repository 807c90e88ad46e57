"""In a traced graph a quantized weight is only a value, so a write to it would be lost."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.multiprocessing.reductions import StorageWeakRef

from _lazuli.quantization.stand_in import StandIn

_REFUSAL = (
    "a compiled function cannot write a quantized layer's weight, nor hand it out to be written. "
    "Write `layer.weight` outside, or give the layer to `skip` of lazuli.quantize"
)

_traced: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("traced", default=None)

_library = torch.library.Library("lazuli", "FRAGMENT")
_library.define("quantized_weight(Tensor(a) values) -> Tensor(a)")
as_weight = torch.ops.lazuli.quantized_weight.default


def _note(values: torch.Tensor) -> torch.Tensor:
    if isinstance(values, FunctionalTensor) and (weights := _traced.get()) is not None:
        weights.append(values.elem)
    return values.view_as(values)


_library.impl("quantized_weight", _note, "CompositeImplicitAutograd")


@contextlib.contextmanager
def refusing_writes() -> Iterator[None]:
    """Around AOTAutograd, whose functionalization notes a write through any alias."""
    weights: list[Any] = []
    token = _traced.set(weights)
    try:
        yield
    finally:
        _traced.reset(token)
    tests = torch._functionalize_has_data_mutation, torch._functionalize_was_storage_changed  # type: ignore[attr-defined]
    if any(is_written(weight) for weight in weights for is_written in tests):
        raise RuntimeError(_REFUSAL)


def _read_only(values: torch.Tensor) -> StandIn:
    def source(writes: bool) -> torch.Tensor:
        if writes:
            raise RuntimeError(_REFUSAL)
        return values

    return StandIn(values, values.device, source)


def refusing_later_writes(module: torch.fx.GraphModule, compiled: Any) -> Any:
    """A weight or a view of one that leaves the graph, as at a graph break, can only be read."""

    def storage_of(node: Any) -> StorageWeakRef | None:
        value: Any = getattr(node, "meta", {}).get("example_value")
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        return StorageWeakRef(value.untyped_storage()) if is_dense else None

    weights = [storage_of(node) for node in module.graph.nodes if node.target is as_weight]
    outputs: Any = module.graph.output_node().args[0] if weights else ()
    leaving = {i for i, node in enumerate(outputs) if (s := storage_of(node)) and s in weights}
    if not leaving:
        return compiled

    def run(*args: Any) -> list[Any]:
        return [_read_only(x) if i in leaving else x for i, x in enumerate(compiled(*args))]

    return run
