"""Reads a prompt once for all of its beams, which Transformers gives a copy each."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from _lazuli.capture.observer import Abandoned
from _lazuli.generation.cache import cache_name
from _lazuli.generation.lookout import Tripwire


def prefill_once(
    prefill: Callable[..., Any],
    beams: int,
    tokens: torch.Tensor,
    config: Any,
    options: dict[str, Any],
) -> Any:
    """For options that `have_fixed_shapes`. None if any code of the user's could tell."""
    # With fewer rows than a step has, products could want their weights in another form.
    copies = -(-beams // tokens.shape[1])

    def of_first_beams(value: Any) -> Any:
        if isinstance(value, dict):
            value = copy.copy(value)
            for key in list(value):
                value[key] = of_first_beams(value[key])
        if not isinstance(value, torch.Tensor):
            return value
        return value.unflatten(0, (-1, beams))[:, :copies].flatten(0, 1)

    def for_each_beam(x: torch.Tensor) -> torch.Tensor:
        return x[::copies, None].expand(-1, beams, *x.shape[1:]).flatten(0, 1)

    name = cache_name(options)
    if copies == beams or config.output_hidden_states or options[name].get_seq_length() > 0:
        return None
    own = of_first_beams(options) | {name: copy.deepcopy(options[name])}
    if own.get("logits_to_keep") == 1:
        own["logits_to_keep"] = beams
    try:
        with Tripwire():
            outputs = prefill(of_first_beams(tokens), config, own)
    except Abandoned:
        return None
    cache = outputs[name]
    parts = ("self_attention_cache", "cross_attention_cache")
    for part in [getattr(cache, each) for each in parts if hasattr(cache, each)] or [cache]:
        for layer in part.layers:
            if layer.is_initialized:
                layer.keys, layer.values = for_each_beam(layer.keys), for_each_beam(layer.values)
    outputs["logits"] = for_each_beam(outputs.logits)
    return outputs
