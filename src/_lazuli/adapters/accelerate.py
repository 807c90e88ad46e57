"""Accelerate; tested with 1.16.

It finds the device by itself, but joins processes only for the devices on its list: under
`torchrun` each would train alone. Its way for several CPUs suits the device, which is one for each.
"""

import os
from typing import Any

import torch

from _lazuli.adapters.patching import wrap


def _adapt(module: Any) -> None:
    alone, several = module.DistributedType.NO, module.DistributedType.MULTI_CPU

    def choose_backend(choose: Any, state: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        backend, kind = choose(state, *args, **kwargs)
        if kind != alone or int(os.environ.get("LOCAL_RANK", -1)) == -1:
            return backend, kind
        state.device = state.device or torch.device("lazuli", 0)
        return backend or "gloo", several

    wrap(module.PartialState, "_prepare_backend", choose_backend)


ADAPTS = {"accelerate.state": _adapt}
