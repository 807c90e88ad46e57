"""Accelerate finds the device by itself, but has fixed lists for joining processes and for RAM."""

import os
from typing import Any

import torch

from _lazuli.adapters.patching import Adapter, amend


def _adapt_state(accelerate: Any) -> None:
    """Under `torchrun` each process would train alone. The way for several CPUs suits us."""
    alone, several = accelerate.DistributedType.NO, accelerate.DistributedType.MULTI_CPU

    def joining(chosen: Any, self: Any) -> Any:
        backend, kind = chosen
        if kind != alone or int(os.environ.get("LOCAL_RANK", -1)) == -1:
            return chosen
        self.device = self.device or torch.device("lazuli", 0)
        return backend or "gloo", several

    amend(accelerate.PartialState, "_prepare_backend", joining)


def _counted_once(budgets: Any, max_memory: Any) -> Any:
    """The device's memory is the host's, as that of an integrated GPU is."""
    if max_memory is None and 0 in budgets:
        budgets.pop("cpu", None)
    return budgets


def _adapt_memory(accelerate: Any) -> None:
    amend(accelerate.utils.modeling, "get_max_memory", _counted_once)


ADAPTERS = [
    Adapter("Accelerate in several processes", "accelerate", ">=1.16,<2", _adapt_state),
    Adapter("counting the device's memory once", "accelerate", ">=1.16,<2", _adapt_memory),
]
