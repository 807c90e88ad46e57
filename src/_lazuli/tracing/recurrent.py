"""Traces a layer of an RNN as one loop, so that its trace does not grow with the sequence."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from _lazuli.fx.operators import aten
from _lazuli.recurrent import layers

_CELLS: dict[Any, str] = {
    function: cell
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for function in (getattr(torch, cell), getattr(aten, cell), getattr(aten, cell).input)
}


@torch.library.register_fake("lazuli::_recurrence")
def _results(input: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return state.new_empty([input.shape[0], *state.shape]), input.new_empty(input.shape)


class RecurrentAsLoops(TorchFunctionMode):
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A packed sequence has its batch sizes where the other form has its state.
        is_padded = (
            op in _CELLS
            and not kwargs
            and isinstance(args[2], list | tuple)
            and isinstance(args[3], bool)
        )
        result = layers.traced_layers(_CELLS[op], *args) if is_padded else None
        return result or op(*args, **kwargs or {})
