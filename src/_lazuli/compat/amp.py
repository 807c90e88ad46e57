"""`torch_xla.amp`."""

from typing import Any

import torch

__all__ = ["GradScaler", "autocast"]


class autocast(torch.autocast):
    def __init__(
        self,
        device: Any,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        super().__init__(torch.device(device).type, dtype, enabled, cache_enabled)


class GradScaler(torch.GradScaler):
    """A step whose gradients overflow is skipped, also with `use_zero_grad`."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        use_zero_grad: bool = False,
    ) -> None:
        super().__init__(
            "lazuli", init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )
