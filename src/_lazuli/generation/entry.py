"""`lazuli.generate`, which can be named without importing Transformers."""

from typing import Any

import torch

from _lazuli.adapters.patching import require

FEATURE = "fast decoding"


def generate(
    model: Any, input_ids: torch.Tensor, inputs_tensor: torch.Tensor | None = None, **kwargs: Any
) -> Any:
    """For Transformers' `model.generate(..., custom_generate=lazuli.generate)`.

    It decodes as the plain loop does, but with a captured step, so the model's Python does not run.
    """
    require(FEATURE)
    if "generation_config" not in kwargs or "stopping_criteria" not in kwargs:
        raise TypeError("call it as model.generate(..., custom_generate=lazuli.generate)")
    from _lazuli.generation import loops

    return loops.captured(model, input_ids, inputs_tensor, **kwargs)
