"""`torch_xla`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from _lazuli.compat import environment
from _lazuli.compat.finder import VERSION
from _lazuli.compat.launcher import spawn
from _lazuli.compat.steps import compile
from _lazuli.compat.steps import mark_step as sync
from _lazuli.compat.xla_model import set_rng_state as manual_seed
from _lazuli.compat.xla_model import xla_device
from _lazuli.compat.xla_model import xla_real_devices as real_devices

__all__ = [
    "__version__", "compile", "device", "device_count", "devices", "launch", "manual_seed",
    "real_devices", "step", "sync",
]  # fmt: skip
__version__ = VERSION

environment.apply()


def device(index: int | None = None) -> torch.device:
    return xla_device(index)


def devices() -> list[torch.device]:
    return [device()]


def device_count() -> int:
    return len(devices())


def step() -> Any:
    return compile()


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)
