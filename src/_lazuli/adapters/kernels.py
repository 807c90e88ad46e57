"""Hugging Face's `kernels`; tested with 0.19.

Transformers asks it for replacement layers at every `train()` and `eval()` of a pretrained model.
It raises for a device that is not on its list; past that, it finds none and keeps the model's own.
"""

from typing import Any

from _lazuli.adapters.patching import wrap


def _adapt(module: Any) -> None:
    wrap(module, "_validate_device_type", lambda validate, name: name == "lazuli" or validate(name))


ADAPTS = {"kernels._internals.layer.kernelize": _adapt, "kernels.layer.kernelize": _adapt}
