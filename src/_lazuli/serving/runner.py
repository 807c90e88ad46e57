"""What the model's process does with a request: batch it, or give it to `lazuli.generate`."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner, prompt_length

from _lazuli.serving.manager import why_not_paged

_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}  # With the values that change nothing.
# Continuous batching ignores any other option.
_BATCHED = {"max_new_tokens", "eos_token_id", "do_sample", "seed", *_SAMPLING}
# Below this, scores can overflow, which would end the whole batch.
_LEAST_TEMPERATURE = 1e-4


def _is_number(value: object, least: float, most: float, *kinds: type) -> bool:
    return value is None or (type(value) in kinds and least <= value <= most)  # type: ignore[operator]


def _checked(inputs: dict[str, Any], options: dict[str, Any], context: int | None) -> None:
    """Cuts the reply to the model's context, past which a batch could fail as a whole."""
    length, wanted = prompt_length(inputs), options["max_new_tokens"]
    if length == 0:
        raise ValueError("The prompt has no tokens.")
    if wanted is None or not _is_number(wanted, 1, math.inf, int):
        raise ValueError(f"max_tokens must be a whole number of 1 or more, not {wanted!r}.")
    for name, most in (("temperature", 1e6), ("top_p", 1)):
        if not _is_number(options[name], 0, most, int, float):
            raise ValueError(f"{name} must be from 0 to {most:g}, not {options[name]!r}.")
    if isinstance(biases := options.get("sequence_bias"), dict):  # JSON's 100 is an int.
        options["sequence_bias"] = {tokens: float(bias) for tokens, bias in biases.items()} or None
    if context is not None:
        options["max_new_tokens"] = min(wanted, context - length)


def _as_tensors(inputs: dict[str, Any]) -> dict[str, Any]:
    return {k: torch.tensor([v]) if isinstance(v, list) else v for k, v in inputs.items()}


class OneByOne(GenerateRunner):
    def __init__(self, model: Any, processor: Any, send: Callable[..., None], context: int | None):
        super().__init__(model, processor, send)
        self._context = context

    def generate(self, number: int, inputs: Any, options: dict[str, Any], stream: bool) -> None:
        _checked(inputs, options, self._context)
        super().generate(number, _as_tensors(inputs), options, stream)


class Batching(CBGenerateRunner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._context = args[-1]

    def generate(self, number: int, inputs: Any, options: dict[str, Any], stream: bool) -> None:
        _checked(inputs, options, self._context)
        if self._honours(options):
            super().generate(number, inputs, options, stream)
        else:
            GenerateRunner.generate(self, number, _as_tensors(inputs), options, stream)

    def _honours(self, options: dict[str, Any]) -> bool:
        config, own = self.manager.generation_config, self.manager.logit_processor.supported_keys
        ends = options["eos_token_id"]
        if any(value is not None for name, value in options.items() if name not in _BATCHED) or any(
            not _is_number(end, -1, math.inf, int)
            for end in (ends if type(ends) is list else [ends])
        ):
            return False
        if not options["do_sample"] or options["temperature"] == 0:
            return not config.do_sample or "top_k" in own
        return (
            bool(config.do_sample)
            and options.get("seed") is None  # A batch shares its generator.
            and _is_number(options["temperature"], _LEAST_TEMPERATURE, math.inf, int, float)
            and _is_number(options["top_k"], 1, 1 << 30, int)
            and all(
                name in own or options[name] in (None, neutral)
                for name, neutral in _SAMPLING.items()
            )
        )


def runner_for(
    model: Any, processor: Any, send: Callable[..., None], config: Any, context: int | None
) -> Any:
    if reason := why_not_paged(model):
        logging.getLogger("lazuli").warning(
            "lazuli: %s is served one request at a time: %s.", type(model).__name__, reason
        )
        return OneByOne(model, processor, send, context)
    return Batching(model, processor, send, config, context)
