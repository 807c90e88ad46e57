"""`lazuli::_routine`: a call that the runtime of packages runs by itself.

It exists only in traces. csrc/package/format.h says what each routine does with its sizes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("lazuli", "FRAGMENT")
_library.define(
    "_routine(Tensor(a!)[] results, Tensor[] operands, str name, SymInt[] sizes, "
    "int[] bodies) -> ()"
)
# These stand around the nodes of a routine's body, with its parameters and with its results.
_library.define("_begin_body(Tensor[] parameters) -> ()")
_library.define("_end_body(Tensor[] results) -> ()")

ROUTINE = torch.ops.lazuli._routine.default
BEGIN_BODY = torch.ops.lazuli._begin_body.default
END_BODY = torch.ops.lazuli._end_body.default
for _operator in (ROUTINE, BEGIN_BODY, END_BODY):
    torch.library.register_fake(_operator, lambda *_: None, lib=_library)
# The tracer runs what has only constants for operands.
for _operator in (BEGIN_BODY, END_BODY):
    _library.impl(_operator, lambda _: None, "CompositeExplicitAutograd")


def blank(like: Tensor, shape: Sequence[Any]) -> Tensor:
    """`new_empty` of a constant would pass for a constant too."""
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def call_routine(
    name: str, sizes: Sequence[Any], operands: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    """It fills the results."""
    ROUTINE(list(results), list(operands), name, list(sizes), [])
