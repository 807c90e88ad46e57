"""Greedy and sampled decoding on the host, with the results of Transformers' loop.

A token pushes all else out of the caches, so each of that loop's small operators costs several
times what it usually does.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import stopping_criteria, utils

from _lazuli import _C
from _lazuli.generation.cache import cache_name
from _lazuli.generation.processors import Processor


def is_unchanged(model: Any, *methods: str) -> bool:
    """Whether the model has Transformers' own form of each."""
    found = (getattr(model, name, None) for name in methods)
    return all(getattr(method, "__module__", None) == utils.__name__ for method in found)


def can_replace(loop: Any, model: Any, config: GenerationConfig) -> bool:
    return (
        loop.__qualname__ == f"{GenerationMixin.__name__}._sample"
        and is_unchanged(model, "_sample", "_has_unfinished_sequences")
        and not config.output_hidden_states
    )


def _last_logits(logits: Tensor) -> Tensor:
    """As a new tensor on the host. NumPy's views cost far less than the device's."""
    last = (logits if logits.shape[1] == 1 else logits[:, -1:]).cpu()
    return torch.from_numpy((last if last.dtype == torch.float32 else last.float()).numpy()[:, 0])


def _drawn(scores: Tensor) -> np.ndarray:
    chances = scores.softmax(-1)
    drawn = _C.one_sample_each(chances)
    return (torch.multinomial(chances, 1) if drawn is None else drawn).numpy()[:, 0]


class _Stops:
    """Asks the criteria only where one of them may hold."""

    def __init__(self, criteria: Any) -> None:
        self._criteria = criteria
        self._ends: set[int] = set()
        self._length = math.inf
        for each in criteria:
            if type(each) is stopping_criteria.EosTokenCriteria:
                self._ends.update(each.eos_token_id.flatten().tolist())
            elif type(each) is stopping_criteria.MaxLengthCriteria:
                warns_at = each.max_position_embeddings or math.inf
                self._length = min(self._length, each.max_length, warns_at)
            else:
                self._length = 0

    def __call__(self, text: np.ndarray, scores: Any) -> np.ndarray | None:
        """Which rows stop, or None if none does."""
        if text.shape[1] < self._length and self._ends.isdisjoint(text[:, -1].tolist()):
            return None
        return np.asarray(self._criteria(torch.from_numpy(text), scores))


def sample(
    model: Any,
    tokens: Tensor,
    logits_processor: Processor,
    stopping_criteria: Any,
    generation_config: GenerationConfig,
    synced_gpus: bool = False,
    streamer: Any = None,
    **options: Any,
) -> Any:
    """It takes what `GenerationMixin._sample` does."""
    config, stops = generation_config, _Stops(stopping_criteria)
    pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
    kept: dict[str, tuple[Tensor, ...]] = {
        name: ()
        for name in ("scores", "logits")
        if config.return_dict_in_generate and getattr(config, f"output_{name}")
    }
    text, stopped = tokens.numpy(), None
    is_seq2seq, samples = model.config.is_encoder_decoder, config.do_sample
    outputs = model._prefill(tokens, config, options, is_first_iteration=not config.is_assistant)
    while True:
        options = model._update_model_kwargs_for_generation(outputs, options, is_seq2seq)
        logits = _last_logits(outputs.logits)
        del outputs
        scores = logits_processor(tokens, logits)
        for name in kept:
            kept[name] += (scores if name == "scores" else logits,)
        chosen = _drawn(scores) if samples else scores.numpy().argmax(1)
        if stopped is not None and pads:
            chosen[stopped] = int(config._pad_token_tensor)
        text = np.concatenate([text, chosen[:, None]], 1)
        tokens = torch.from_numpy(text)
        if (now := stops(text, kept.get("scores"))) is not None:
            stopped = now if stopped is None else stopped | now
        if streamer is not None:
            streamer.put(torch.from_numpy(chosen))
        if stopped is not None and stopped.all():
            break
        inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **options)
        outputs = model(**inputs, return_dict=True)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return tokens
    kind: Any = (
        utils.GenerateEncoderDecoderOutput if is_seq2seq else utils.GenerateDecoderOnlyOutput
    )
    cache_field = dataclasses.fields(kind)[-1].name  # Releases differ in what they call it.
    return kind(sequences=tokens, **kept, **{cache_field: options.get(cache_name(options))})
