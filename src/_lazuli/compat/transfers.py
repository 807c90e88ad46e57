"""The functions of `torch_xla.core.xla_model` that move nested data to and from the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from _lazuli.compat.batches import rewritten, selected
from _lazuli.compat.spmd.inputs import ShardingSpec


class ToXlaTensorArena:
    """Converts all the selected parts of a structure in one call."""

    def __init__(
        self, convert_fn: Callable[[list[Any]], list[Any]], select_fn: Callable[[Any], bool]
    ) -> None:
        self._convert, self._select = convert_fn, select_fn

    def transform(self, inputs: Any) -> Any:
        parts = selected(inputs, self._select)
        converted = list(self._convert(parts)) if parts else []
        if len(converted) != len(parts):
            raise ValueError(f"convert_fn gave {len(converted)} values for {len(parts)}")
        converted.reverse()
        return rewritten(inputs, self._select, lambda _: converted.pop())


def sent(tensor: torch.Tensor, device: Any, sharding: ShardingSpec | None = None) -> torch.Tensor:
    """As in PyTorch/XLA, the copy is a leaf, which collects its own gradient."""
    if sharding is not None and sharding.can_apply(tensor):
        return sharding._send(tensor).requires_grad_(tensor.requires_grad)
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def send_cpu_data_to_device(datas: Any, device: Any, input_sharding: Any = None) -> Any:
    """A lone tensor comes back in a list."""
    if not isinstance(input_sharding, ShardingSpec | None):
        raise TypeError(f"input_sharding is a ShardingSpec, not {input_sharding!r}")
    return rewritten(
        [datas] if type(datas) is torch.Tensor else datas,
        # A packed sequence knows which of its tensors has to stay on the CPU.
        lambda x: isinstance(x, PackedSequence) or (type(x) is torch.Tensor and x.is_cpu),
        lambda x: (
            x.to(device) if isinstance(x, PackedSequence) else sent(x, device, input_sharding)
        ),
    )


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    if not convert:
        return data
    return rewritten(data, torch.is_tensor, lambda x: x if x.is_cpu else sent(x, "cpu"))
