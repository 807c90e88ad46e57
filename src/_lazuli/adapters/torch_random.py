"""PyTorch's uses of the device's generator, which it takes for a seed and an offset.

The device's generator is the CPU's Mersenne Twister, whose state is a table, and which cannot skip.
"""

import copyreg
import functools
from typing import Any
from unittest import mock

import torch

from _lazuli import replicated_draws
from _lazuli.adapters.patching import Adapter, amend, keep, wrap
from _lazuli.versions import TORCH_RELEASES

_GPU_STATE_BYTES = 16


class _Branching:
    """A state as DTensor wants it: each shard draws at its own offset, and then all move on."""

    def __init__(self, state: torch.Tensor) -> None:
        self._origin = state.cpu()
        self.offset = torch.zeros(1, dtype=torch.int64, device="cpu")

    @property
    def state(self) -> torch.Tensor:
        return replicated_draws.branch(self._origin, int(self.offset))


def _get_tracked(get: Any, tracker: Any, /) -> Any:
    if tracker._device.type != "lazuli":
        return get(tracker)
    return replicated_draws.get_state().to(tracker._device)


def _set_tracked(put: Any, tracker: Any, state: torch.Tensor, /) -> None:
    if tracker._device.type == "lazuli":
        replicated_draws.set_state(state)
    else:
        put(tracker, state)


def _adapt_dtensor(module: Any) -> None:
    def read_state(philox: Any, state: torch.Tensor) -> Any:
        return philox(state) if state.numel() == _GPU_STATE_BYTES else _Branching(state)

    wrap(module, "_PhiloxState", read_state)
    wrap(module.OffsetBasedRNGTracker, "_get_device_state", _get_tracked)
    wrap(module.OffsetBasedRNGTracker, "_set_device_state", _set_tracked)


def _draw_shard(kernel: Any, start: int, end: int, draw: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(torch.is_tensor(arg) and arg.device.type == "lazuli" for arg in args):
        return kernel(start, end, draw, *args, **kwargs)
    cpu, origin = torch.get_rng_state(), replicated_draws.get_state()
    torch.set_rng_state(replicated_draws.branch(origin, start))
    try:
        return draw(*args, **kwargs)
    finally:
        torch.set_rng_state(cpu)
        replicated_draws.set_state(replicated_draws.branch(origin, end))


def _generators_device(found: Any, args: Any) -> Any:
    has_ours = any(torch.is_tensor(arg) and arg.device.type == "lazuli" for arg in args)
    return "cpu" if found == "lazuli" or (found is None and has_ours) else found


def _adapt_recomputation(module: Any) -> None:
    """A compiled checkpoint saves and restores the generator of a device on a fixed list."""
    amend(module, "get_device", _generators_device)
    if operator := getattr(module, "run_dtensor_rng_op", None):  # Older releases have none.
        kernels, key = operator.py_kernels, torch._C.DispatchKey.BackendSelect
        keep(mock.patch.dict(kernels, {key: functools.partial(_draw_shard, kernels[key])}))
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
