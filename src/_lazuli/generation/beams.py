"""Spares Transformers' beam search the work that cannot change its results."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from _lazuli.capture.observer import Abandoned
from _lazuli.generation.cache import cache_name
from _lazuli.generation.lookout import Tripwire
from _lazuli.generation.sampling import is_unchanged


def prefill_once(
    prefill: Callable[..., Any],
    beams: int,
    fewest_rows: int,
    tokens: torch.Tensor,
    config: Any,
    options: dict[str, Any],
) -> Any:
    """Reads a prompt once for all its beams, with options that `have_fixed_shapes`. None if any
    code of the user's could tell."""
    copies = -(-fewest_rows // tokens.shape[1])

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
        own["logits_to_keep"] = fewest_rows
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


def _contenders(scores: np.ndarray, count: int) -> np.ndarray | None:
    """Of [texts, beams, tokens], the tokens that may be among some text's `count` best."""
    # Vectors find the maxima of this many interleaved parts. Any `count` of those bound the rest.
    parts, flat = 256, scores.reshape(len(scores), -1)
    if count > parts // 4 or flat.shape[1] < 4 * parts:
        return None
    maxima = flat[:, : flat.shape[1] // parts * parts].reshape(len(flat), -1, parts).max(1)
    least = np.sort(maxima)[:, -count, None, None]
    columns = np.flatnonzero(~(scores < least).all((0, 1)))
    return columns if len(columns) < scores.shape[2] // 4 else None


class Shortcuts:
    """What the search takes for the model, if it is on the host and does not sample."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        return self._model(**inputs)

    @classmethod
    def around(cls, search: Callable[..., Any], model: Any) -> Callable[..., Any]:
        replaced = (name for name in vars(cls) if not name.startswith("__") and name != "around")
        if not is_unchanged(model, *replaced):
            return search
        return lambda stand_in, *args, **kwargs: search(cls(stand_in), *args, **kwargs)

    def _get_top_k_continuations(self, accumulated_log_probs: torch.Tensor, **given: Any) -> Any:
        scores = accumulated_log_probs.numpy().reshape(given["batch_size"], given["num_beams"], -1)
        if (columns := _contenders(scores, given["beams_to_keep"])) is None:
            return self._model._get_top_k_continuations(accumulated_log_probs, **given)
        narrowed = torch.from_numpy(scores[:, :, columns].reshape(len(scores), -1))
        best = self._model._get_top_k_continuations(narrowed, **given)
        chosen = best[1].numpy()[:, :, given["cur_len"]]
        chosen[:] = columns[chosen]
        return best

    def _get_running_beams_for_next_iteration(self, **given: Any) -> Any:
        if given["next_token_hits_stopping_criteria"].numpy().any():
            return self._model._get_running_beams_for_next_iteration(**given)
        names = ("topk_running_sequences", "topk_log_probs", "topk_running_beam_indices")
        return [given[name][:, : given["num_beams"]] for name in names]

    def _update_finished_beams(self, **given: Any) -> Any:
        if given["next_token_hits_stopping_criteria"].numpy().any():
            return self._model._update_finished_beams(**given)
        return [given[n] for n in ("sequences", "beam_scores", "beam_indices", "is_sent_finished")]
