"""A decoder's step on some tokens, with a cache of one size for the whole context."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticCache

from _lazuli.generation.attention import serve_as_sdpa
from _lazuli.generation.cache import FixedLayer, cache_name, can_rewind, why_unsupported


def _room_for(example: Tensor, context: int) -> Tensor:
    """NumPy's zeros take no memory until they are written."""
    shape = (*example.shape[:-2], context, example.shape[-1] * example.element_size())
    return torch.from_numpy(np.zeros(shape, np.uint8)).view(example.dtype).to(example.device)


class Step(torch.nn.Module):
    """From tokens, and the position of the first, to the logits after the last.

    `outputs` are the model's own for some prompt, whose cache shows what this one has to hold.
    """

    def __init__(self, model: Any, outputs: Any, context: int) -> None:
        super().__init__()
        self.model, self.keyword = model, cache_name(outputs)
        cache = outputs.get(self.keyword)
        if reason := why_unsupported(cache) or (
            "" if can_rewind(cache) else "it has recurrent layers"
        ):
            raise ValueError(f"cannot package {type(model).__name__} as a language model: {reason}")
        self.keeps_logits = model._supports_logits_to_keep()
        self.windows = [getattr(layer, "sliding_window", None) for layer in cache.layers]
        self.cache = torch.nn.ModuleList(torch.nn.Module() for _ in cache.layers)
        for ours, theirs in zip(self.cache, cache.layers, strict=True):
            for name in ("keys", "values"):
                is_used = theirs.is_initialized
                ours.register_buffer(
                    name, _room_for(getattr(theirs, name), context) if is_used else None
                )
        serve_as_sdpa()

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        layers = [FixedLayer(window) for window in self.windows]
        for layer, held in zip(layers, self.cache, strict=True):
            layer.keys, layer.values, layer.cumulative_length = (
                held.keys,
                held.values,
                start.clone(),
            )
            layer.is_initialized = layer.has_ranges = held.keys is not None
            layer.max_cache_len = layer.keys.shape[-2] if layer.is_initialized else 0
        cache = StaticCache.__new__(StaticCache)
        Cache.__init__(cache, layers=layers)
        inputs = {
            "input_ids": tokens[None],
            "position_ids": (torch.arange(tokens.shape[0], device=tokens.device) + start)[None],
            self.keyword: cache,
        }
        if self.keeps_logits:
            inputs["logits_to_keep"] = 1
        return self.model(**inputs, use_cache=True).logits[0, -1].float()
