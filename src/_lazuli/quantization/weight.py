"""A quantized layer's `weight`: a stand-in for the parameter that a write puts in its place."""

import functools
import logging
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from _lazuli.quantization.matrix import QuantizedWeight
from _lazuli.quantization.stand_in import Source, StandIn

# Every quantized layer, so that a write finds all that are tied to the weight.
LAYERS: weakref.WeakSet[Any] = weakref.WeakSet()
# The stand-in and the memory of each matrix, while anyone holds them.
_in_use: weakref.WeakKeyDictionary[QuantizedWeight, dict[type, weakref.ref[Any]]]
_in_use = weakref.WeakKeyDictionary()


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("lazuli").warning(message)


class Weight:
    """The float weight that a matrix stands for."""

    def __init__(self, matrix: QuantizedWeight, is_transposed: bool) -> None:
        self.matrix, self.is_transposed = matrix, is_transposed
        self.words, self.dtype = matrix.words, matrix.dtype

    def dequantized(self) -> Tensor:
        weight = self.matrix.dequantized(self.words, self.dtype)
        return weight.mT.contiguous() if self.is_transposed else weight

    def stand_in(self) -> StandIn:
        """Tied layers give the same one."""
        if (found := self._current(StandIn)) is not None:
            return found
        with torch._C.DisableTorchFunctionSubclass():
            shape, device = self.matrix.float_shape(), self.words.device
        sizes = (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else shape
        like = torch.empty(sizes, dtype=self.dtype, device="meta")
        made = StandIn(like, device, self._source)
        made.weight, made._is_param = self, True
        return self._noted(made)

    def _current(self, kind: Any) -> Any:
        """A move or a cast gives the matrix other words, and so outdates what was made before."""
        found: Any = _in_use.get(self.matrix, {}).get(kind, lambda: None)()
        return found if type(found) is kind and found.weight.words is self.matrix.words else None

    def _noted(self, made: Any) -> Any:
        _in_use.setdefault(self.matrix, {})[type(made)] = weakref.ref(made)
        return made

    def _source(self, writes: bool) -> Tensor:
        return self.realize() if writes or self.matrix.successor else self.memory()(False)

    def memory(self) -> Source:
        """What its views share. As in floats, they keep it when the parameter is given another."""
        if self.matrix.successor:
            memory = self.matrix.successor[0].detach()
            return lambda writes: memory
        return self.unwritten()

    def unwritten(self) -> "_Memory":
        now = Weight(self.matrix, self.is_transposed)
        return self._current(_Memory) or self._noted(_Memory(now))

    def realize(self, stand_in: StandIn | None = None) -> nn.Parameter:
        """The parameter that takes the matrix's place in all its layers, frozen.

        Rounding again would erase a change that is smaller than a step, as an adapter's is. A
        stand-in that is given becomes that parameter, so that an optimizer may hold it.
        """
        if not self.matrix.successor:
            with torch.inference_mode(False):
                parameter: Any = nn.Parameter(self.unwritten().allocate(), requires_grad=False)
            self.matrix.successor = (parameter if stand_in is None else stand_in.become(parameter),)
            for layer in list(LAYERS):
                if self.matrix in layer.matrices().values():
                    _say_once(
                        "lazuli: a quantized layer whose weight may be written becomes float."
                    )
                    layer.restore()
        return self.matrix.successor[0]


class _Memory:
    def __init__(self, weight: Weight) -> None:
        self.weight = weight
        self._tensor: Tensor | None = None

    def __call__(self, writes: bool) -> Tensor:
        if not writes:
            return self.weight.dequantized() if self._tensor is None else self._tensor
        if self.weight.words is self.weight.matrix.words:
            self.weight.realize()
        return self.allocate()

    def allocate(self) -> Tensor:
        with torch.inference_mode(False):
            self._tensor = self(False)
        return self._tensor
