"""Spares Transformers' logits processors, on the host, their passes over the whole vocabulary."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Processor = Callable[[Tensor, Tensor], Tensor]

# Each bans the tokens in an attribute, at some lengths of the text.
_BANS: dict[str, tuple[str, Callable[[Any, int], bool]]] = {
    "MinLengthLogitsProcessor": ("eos_token_id", lambda p, n: n < p.min_length),
    "MinNewTokensLengthLogitsProcessor": (
        "eos_token_id",
        lambda p, n: n - p.prompt_length_to_skip < p.min_new_tokens,
    ),
    "SuppressTokensLogitsProcessor": ("suppress_tokens", lambda p, n: True),
    "SuppressTokensAtBeginLogitsProcessor": (
        "begin_suppress_tokens",
        lambda p, n: n == p.begin_index,
    ),
}
# To these, a token that is ruled out might as well not exist. Top-p's sort of a whole vocabulary
# takes half as long as a small model's token.
_TRUNCATIONS = frozenset(
    f"{kind}LogitsWarper" for kind in ("TopP", "MinP", "Typical", "Epsilon", "Eta")
)


def _candidates(scores: Tensor) -> Tensor | None:
    """The tokens that some row has not ruled out. None if they are too many to be worth picking."""
    columns = np.flatnonzero((scores.numpy() != -math.inf).any(0))
    return torch.from_numpy(columns) if 0 < len(columns) < scores.shape[1] // 4 else None


def _banning(processor: Any, banned: np.ndarray, applies: Callable[[Any, int], bool]) -> Processor:
    def ban(tokens: Tensor, scores: Tensor) -> Tensor:
        if applies(processor, tokens.shape[1]):
            array = scores.numpy()
            array[:, banned[banned < array.shape[1]]] = -math.inf
        return scores

    return ban


def _on_candidates(processor: Processor) -> Processor:
    def truncate(tokens: Tensor, scores: Tensor) -> Tensor:
        if (columns := _candidates(scores)) is None:
            return processor(tokens, scores)
        return scores.index_copy(1, columns, processor(tokens, scores.index_select(1, columns)))

    return truncate


def shortcut(processor: Any) -> Any:
    """For one of exactly Transformers' classes, and fp32 scores, which it may overwrite."""
    name = type(processor).__name__
    if name in _TRUNCATIONS and processor.filter_value == -math.inf:
        return _on_candidates(processor)
    attribute, applies = _BANS.get(name, ("", None))
    banned = getattr(processor, attribute, None)
    if applies and isinstance(banned, Tensor) and banned.dtype == torch.int64:
        return _banning(processor, banned[banned >= 0].numpy(), applies)
    return processor
