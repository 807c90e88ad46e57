"""`lazuli.package_language_model`: checks the model, and packages its step."""

import itertools
import logging
import operator
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import Dim

from _lazuli import _C
from _lazuli.generation.cache import cache_name, can_rewind, most_positions
from _lazuli.language.step import RECURRENT_STATES, Step, states_of
from _lazuli.packages import writing
from _lazuli.quantization.layers import is_quantized

_DEFAULT_CONTEXT = 4096
# A prompt goes by in parts of at most so many tokens. Products gain little from more rows.
_MOST_TOKENS_AT_ONCE = 128
# Recurrent layers loop over tokens in Python, so each count takes a trace. They get this one and 1.
_RECURRENT_TOKENS_AT_ONCE = 16
_PROBE_TOKENS = 7


def _context_for(model: Any, context: int | None) -> int:
    most = most_positions(model) or 2**31 - 1
    context = min(most, _DEFAULT_CONTEXT) if context is None else operator.index(context)
    if not 1 <= context <= most:
        raise ValueError(f"context must be from 1 to the model's {most} positions, not {context}")
    return context


def _stops_of(model: Any) -> list[int]:
    stops = getattr(getattr(model, "generation_config", None) or model.config, "eos_token_id", None)
    return [] if stops is None else torch.as_tensor(stops).flatten().tolist()


def _check_step(model: Any, tokens: torch.Tensor, outputs: Any, at_once: int) -> None:
    """A model may count positions, or mask, in a way that a cache of one size misleads."""
    step, wanted = Step(model, outputs, 2 * len(tokens)), outputs.logits[0].float()
    # Rounding to 8 bits, of floats or of activations, moves logits by a few hundredths.
    is_rough = is_quantized(model) or model.dtype.itemsize < 4
    tolerance = (0.15 if is_rough else 1e-3) * wanted.abs().max()
    refusal = f"cannot package {type(model).__name__} as a language model: with a cache of one size"
    ends = {*range(0, len(tokens), at_once), len(tokens) - 1, len(tokens)}
    for start, end in itertools.pairwise(sorted(ends)):
        try:
            logits = step(tokens[start:end], tokens.new_tensor(start))
        except Exception as error:
            raise ValueError(f"{refusal} it raises {type(error).__name__}: {error}") from error
        if not (logits - wanted[end - 1]).abs().max() <= tolerance:
            raise ValueError(f"{refusal} it gives other logits")


def _uses_every_state(model: Any, tokens: torch.Tensor, outputs: Any) -> bool:
    """Mamba starts anew when it is given several tokens, which may move its logits but little."""
    for name in RECURRENT_STATES:
        step = Step(model, outputs, 2 * len(tokens))
        states = [state for layer in step.layers for state in states_of(layer, name)]
        for state in states:
            state.fill_(torch.nan if state.is_floating_point() else 0)
        if states and not step(tokens[:2], tokens.new_tensor(1)).isnan().any():
            return False
    return True


def _counts_for(model: Any, tokens: torch.Tensor, outputs: Any, context: int) -> Any:
    """How many tokens a step takes. Some models go on from their cache only one at a time."""
    try:
        _check_step(model, tokens, outputs, at_once=3)
        takes_several = _uses_every_state(model, tokens, outputs)
    except ValueError:
        takes_several = False
    if not takes_several:
        _check_step(model, tokens, outputs, at_once=1)
        logging.getLogger("lazuli").warning(
            "lazuli: the package feeds a prompt one token at a time, since %s cannot go on from "
            "its cache with several.",
            type(model).__name__,
        )
        return Dim.DYNAMIC(min=1, max=1)
    if can_rewind(outputs[cache_name(outputs)]):
        return Dim.DYNAMIC(min=1, max=min(context, _MOST_TOKENS_AT_ONCE))
    return (min(max(context, 2), _RECURRENT_TOKENS_AT_ONCE) - 1) * Dim("many", max=1) + 1


def write(
    model: Any,
    path: str | os.PathLike[str],
    context: int | None,
    targets: str | Iterable[str] | None,
    threads: int | None,
) -> None:
    model = getattr(model, "_orig_mod", model)  # What torch.compile has wrapped.
    if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        raise TypeError(
            "expected a decoder of Transformers, as AutoModelForCausalLM gives, not a "
            f"{type(model).__name__}"
        )
    context, options = _context_for(model, context), writing.Options(targets, threads)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            tokens = torch.arange(3, 3 + min(_PROBE_TOKENS, context), device=model.device)
            outputs = model(input_ids=tokens[None], use_cache=True)
            counts = _counts_for(model, tokens, outputs, context)
        rewinds = can_rewind(outputs[cache_name(outputs)])
        language = _C.PackageLanguage(context, outputs.logits.shape[-1], _stops_of(model), rewinds)
        example = tokens.new_zeros(1), tokens.new_tensor(0)
        step = Step(model, outputs, context)
        writing.write(step, [example], path, options, ({0: counts}, None), language)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
