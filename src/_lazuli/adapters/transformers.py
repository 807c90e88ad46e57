"""Transformers; tested with 5.27.

`Trainer` and `pipeline` choose from a fixed list of devices, and so does the test for bf16.
"""

from typing import Any

import torch

from _lazuli.adapters.patching import wrap


def _training_device(choose: Any, arguments: Any) -> torch.device:
    """Accelerate moves the batches, so the model must be where it says."""
    device = choose(arguments)
    state = getattr(arguments, "distributed_state", None)
    if state is None or state.device.type != "lazuli":
        return device
    arguments._n_gpu = 1
    return torch.device("lazuli", 0)


def _start_pipeline(start: Any, pipeline: Any, /, model: Any, *args: Any, **kwargs: Any) -> None:
    placed = getattr(model, "hf_device_map", None) is not None
    if not placed and kwargs.get("device") in (None, 0):
        kwargs["device"] = torch.device("lazuli", 0)
    start(pipeline, model, *args, **kwargs)
    if placed and model.device.type == "lazuli":
        pipeline.device = model.device


def _adapt_trainer(module: Any) -> None:
    wrap(vars(module.TrainingArguments)["_setup_devices"], "func", _training_device)


def _adapt_pipelines(module: Any) -> None:
    wrap(module.Pipeline, "__init__", _start_pipeline)


def _adapt_bf16(module: Any) -> None:
    wrap(module, "is_torch_bf16_gpu_available", lambda _: True)


ADAPTS = {
    "transformers.training_args": _adapt_trainer,
    "transformers.pipelines.base": _adapt_pipelines,
    "transformers.utils.import_utils": _adapt_bf16,
}
