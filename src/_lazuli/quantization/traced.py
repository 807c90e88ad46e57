"""In a traced graph a quantized weight is only a value, so a write to it would be lost."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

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
        raise RuntimeError(
            "a compiled function cannot write a quantized layer's weight. Write it outside, or "
            "give the layer to `skip` of lazuli.quantize"
        )
