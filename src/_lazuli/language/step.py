"""A decoder's step on some tokens, with a cache of one size for the whole context."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, EncoderDecoderCache, StaticCache

from _lazuli.generation.attention import serve_as_sdpa
from _lazuli.generation.cache import cache_name, static_layers, why_unsupported

RECURRENT_STATES = ("conv_states", "recurrent_states")


def states_of(layer: Any, name: str) -> list[Tensor]:
    return [state for state in getattr(layer, name, {}).values() if state is not None]


def _room_for(example: Tensor, context: int) -> Tensor:
    """NumPy's zeros take no memory until they are written."""
    shape = (*example.shape[:-2], context, example.shape[-1] * example.element_size())
    return torch.from_numpy(np.zeros(shape, np.uint8)).view(example.dtype).to(example.device)


def _empty_layers(cache: Any, context: int) -> list[Any]:
    layers = list(map(copy.copy, static_layers(cache)))
    for ours, theirs in zip(layers, cache.layers, strict=True):
        if getattr(theirs, "is_initialized", False):
            ours.keys, ours.values = (_room_for(x, context) for x in (theirs.keys, theirs.values))
            ours.is_initialized, ours.has_ranges, ours.max_cache_len = True, True, context
        for name in RECURRENT_STATES:
            if states := getattr(ours, name, None):
                zeros = {i: x if x is None else torch.zeros_like(x) for i, x in states.items()}
                setattr(ours, name, zeros)
    return layers


def _layer_at(start: Tensor, layer: Any) -> Any:
    """It shares the tensors. Position 0 starts a text, whose recurrent states are zeros."""
    layer = copy.copy(layer)
    layer.cumulative_length, layer.cumulative_length_linear = start.clone(), start.clone()
    for name in RECURRENT_STATES:
        for state in states_of(layer, name):
            state.masked_fill_(start == 0, 0)
    return layer


class Step:
    """From tokens, and the position of the first, to the logits after the last.

    `outputs` are the model's own for some prompt, whose cache shows what this one has to hold.
    """

    def __init__(self, model: Any, outputs: Any, context: int) -> None:
        self.model, self.keyword = model, cache_name(outputs)
        cache = outputs.get(self.keyword)
        has_encoder = isinstance(cache, EncoderDecoderCache)
        if reason := "its cache is for an encoder too" if has_encoder else why_unsupported(cache):
            raise ValueError(f"cannot package {type(model).__name__} as a language model: {reason}")
        self.options = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        self.layers = _empty_layers(cache, context)
        serve_as_sdpa()

    def __call__(self, tokens: Tensor, start: Tensor) -> Tensor:
        cache = StaticCache.__new__(StaticCache)
        Cache.__init__(cache, layers=[_layer_at(start, layer) for layer in self.layers])
        positions = torch.arange(tokens.shape[0], device=tokens.device) + start
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], self.keyword: cache}
        return self.model(**inputs, **self.options, use_cache=True).logits[0, -1].float()
