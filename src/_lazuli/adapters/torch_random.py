"""PyTorch's uses of the device's generator, which it takes for a seed and an offset.

The device's generator is the CPU's Mersenne Twister, whose state is a table, and which cannot skip.
"""

import copyreg
import hashlib
from typing import Any
from unittest import mock

import torch

from _lazuli.adapters.patching import Adapter, amend, keep, wrap
from _lazuli.versions import TORCH_RELEASES

# Where a CPU generator's state holds its position and its table, of 32-bit words in 64 bits each.
_TABLE_WORDS = 624
_TABLE = slice(24, 24 + 8 * _TABLE_WORDS)
_GPU_STATE_BYTES = 16


class _Branching:
    """A state as DTensor wants it: each shard draws at its own offset, and then all move on.

    An offset here names a stream of its own, whose table is a hash of the offset and the state.
    """

    def __init__(self, state: torch.Tensor) -> None:
        self._origin = state.cpu()
        self.offset = torch.zeros(1, dtype=torch.int64, device="cpu")

    @property
    def state(self) -> torch.Tensor:
        if self.offset.item() == 0:
            return self._origin
        key = self._origin[: _TABLE.stop].numpy().tobytes() + self.offset.numpy().tobytes()
        words = bytearray(hashlib.shake_128(key).digest(4 * _TABLE_WORDS))
        generator = torch.Generator().set_state(self._origin)
        # Seeding drops the position, and any normal number that was kept for the next draw.
        state = generator.manual_seed(generator.initial_seed()).get_state()
        state[_TABLE].view(torch.int64).copy_(torch.frombuffer(words, dtype=torch.uint32))
        return state


def _adapt_dtensor(module: Any) -> None:
    def read_state(philox: Any, state: torch.Tensor) -> Any:
        return philox(state) if state.numel() == _GPU_STATE_BYTES else _Branching(state)

    wrap(module, "_PhiloxState", read_state)


def _generators_device(found: Any, args: Any) -> Any:
    has_ours = any(torch.is_tensor(arg) and arg.device.type == "lazuli" for arg in args)
    return "cpu" if found == "lazuli" or (found is None and has_ours) else found


def _adapt_recomputation(module: Any) -> None:
    """A compiled checkpoint saves and restores the generator of a device on a fixed list."""
    amend(module, "get_device", _generators_device)
    if operator := getattr(module, "run_dtensor_rng_op", None):  # Older releases have none.
        kernels, keys = operator.py_kernels, torch._C.DispatchKey
        # This one would refuse the CPU. Its kernel for CUDA serves any device.
        keep(mock.patch.dict(kernels, {keys.BackendSelect: kernels[keys.CUDA]}))
        operator._dispatch_cache.clear()


def _reduce_generator(generator: torch.Generator) -> Any:
    if generator.device.type != "lazuli":
        return generator.__reduce__()
    no_offset = generator.initial_seed(), None, generator.get_state()
    return torch.Generator, (generator.device,), no_offset


def _adapt_pickling(_: Any) -> None:
    copyreg.pickle(torch.Generator, _reduce_generator)


ADAPTERS = [
    Adapter(feature, module, TORCH_RELEASES, adapt)
    for feature, module, adapt in (
        ("DTensor's RNG on the device", "torch.distributed.tensor._random", _adapt_dtensor),
        ("the RNG of a compiled checkpoint", "torch._prims.rng_prims", _adapt_recomputation),
        ("pickling the device's generators", "torch.random", _adapt_pickling),
    )
]
