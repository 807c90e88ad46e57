"""Accelerate finds the device by itself, but has fixed lists for joining processes and for RAM."""

import os
from typing import Any

import torch

from _lazuli.adapters.patching import Adapter, amend


def _counted_once(budgets: Any, max_memory: Any) -> Any:
    """The device's memory is the host's, as that of an integrated GPU is."""
    if max_memory is None and 0 in budgets:
        budgets.pop("cpu", None)
    return budgets


def _adapt(accelerate: Any) -> None:
    alone, several = accelerate.DistributedType.NO, accelerate.DistributedType.MULTI_CPU

    def joining(chosen: Any, self: Any) -> Any:
        """Under `torchrun` each process would train alone. The way for several CPUs suits us."""
        backend, kind = chosen
        if kind != alone or int(os.environ.get("LOCAL_RANK", -1)) == -1:
            return chosen
        self.device = self.device or torch.device("lazuli", 0)
        return backend or "gloo", several

    amend(accelerate.PartialState, "_prepare_backend", joining)
    amend(accelerate.utils.modeling, "get_max_memory", _counted_once)


ADAPTERS = [Adapter("the device in Accelerate", "accelerate", ">=1.16,<2", _adapt)]
