"""Hugging Face's `kernels`.

Transformers asks it for replacement layers at every `train()` and `eval()` of a pretrained model.
It raises for a device that is not on its list; past that, it finds none and keeps the model's own.
"""

import inspect
from typing import Any

from _lazuli.adapters.patching import Adapter, wrap


def _validate(validate: Any, device_type: Any, *args: Any, **kwargs: Any) -> Any:
    return None if device_type == "lazuli" else validate(device_type, *args, **kwargs)


def _adapt(kernels: Any) -> None:
    wrap(inspect.getmodule(kernels.kernelize), "_validate_device_type", _validate)


ADAPTERS = [Adapter("`kernelize` on the device", "kernels", ">=0.9", _adapt)]
