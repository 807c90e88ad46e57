"""`torch_xla.amp.syncfree`. These spare a GPU a wait for the host, which here costs nothing."""

from typing import Any

import torch

__all__ = ["SGD", "Adam", "AdamW"]


class _Skipping:
    def step(self, closure: Any = None, found_inf: torch.Tensor | None = None) -> Any:
        return None if found_inf else super().step(closure)  # type: ignore[misc]


class SGD(_Skipping, torch.optim.SGD):
    pass


class Adam(_Skipping, torch.optim.Adam):
    pass


class AdamW(_Skipping, torch.optim.AdamW):
    pass
