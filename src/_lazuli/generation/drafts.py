"""Prompt lookup and assisted decoding, beneath a loop that takes one token at a time.

A step runs the last token and a draft of the next ones. For as long as the loop then chooses what
was drafted, its logits are there already. So it chooses what it would have without a draft.
"""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, Protocol

import torch
from transformers import GenerationConfig

from _lazuli.generation.cache import GrowingCache, cache_name, most_positions

# With the last token, this is as many rows as a product multiplies while a weight streams by.
_LONGEST_DRAFT = 2


class Drafter(Protocol):
    def propose(self, tokens: list[int], count: int) -> list[int]:
        """So many tokens that may follow these, or none."""


class Lookup:
    """Drafts what followed the last few tokens before, while such guesses have been right."""

    # A drafted token costs up to a fifth of a step. It is wasted whenever one before it is wrong.
    _LEAST_TRUST = 0.6
    _WEIGHT_OF_A_GUESS = 0.3
    # Any word has occurred before, and says little of the next one.
    _LONGEST_MATCH, _SHORTEST_MATCH = 3, 2

    def __init__(self, longest_match: int | None) -> None:
        longest = longest_match or self._LONGEST_MATCH
        self._sizes = range(longest, min(longest, self._SHORTEST_MATCH) - 1, -1)
        self._followers: dict[tuple[int, ...], int] = {}  # Where each run of tokens last ended.
        self._indexed = 0
        self._guess: tuple[int, list[int]] = (0, [])
        self._trust = 0.0

    def propose(self, tokens: list[int], count: int) -> list[int]:
        start, guess = self._guess
        for guessed, chosen in zip(guess, tokens[start:], strict=False):
            self._trust += self._WEIGHT_OF_A_GUESS * ((guessed == chosen) - self._trust)
            if guessed != chosen:
                break
        for end in range(self._indexed, len(tokens)):
            for size in self._sizes:
                self._followers[tuple(tokens[max(end - size, 0) : end])] = end
        self._indexed = len(tokens)
        ends = (self._followers.get(tuple(tokens[-size:])) for size in self._sizes)
        found = next((end for end in ends if end is not None), len(tokens))
        guess = (tokens[found : found + count] * count)[:count]
        self._guess = len(tokens), guess
        return guess if self._trust >= self._LEAST_TRUST else []


class Assistant:
    """Drafts the most likely tokens of a smaller model, whose step is captured too."""

    def __init__(self, model: Any, new_step: Callable[[], Callable[..., Any]]) -> None:
        self._model, self._new_step, self._step = model, new_step, new_step()
        self._growing: GrowingCache | None = None
        self._name = ""
        self._fed: list[int] = []
        self._agreed = 0  # So many of those are known to be the loop's.

    def propose(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) + count > (most_positions(self._model) or len(tokens) + count):
            return []
        if self._growing is None:
            self._read_prompt(tokens[:-1])
        growing, kept = self._growing, self._agreed
        assert growing is not None
        while kept < min(len(self._fed), len(tokens) - 1) and self._fed[kept] == tokens[kept]:
            kept += 1
        growing.count_tokens(kept - len(self._fed))
        rewound, new, draft = len(self._fed) - kept, tokens[kept:], list[int]()
        if growing.lacks_room(len(new) + count):
            growing.grow(len(new) + count)
            self._step = self._new_step()
        while len(draft) < count:
            inputs: dict[str, Any] = {
                "input_ids": _on_device([new]),
                "rewound": _on_device(rewound),
            }
            inputs |= {self._name: growing.cache, "use_cache": True}
            logits = self._step(inputs, contextlib.nullcontext)[0].logits
            growing.count_tokens(len(new))
            rewound, new = 0, [int(logits[0, -1].cpu().float().numpy().argmax())]
            draft += new
        self._fed, self._agreed = tokens + draft[:-1], len(tokens)
        return draft

    def _read_prompt(self, tokens: list[int]) -> None:
        options = {"logits_to_keep": 1} if self._model._supports_logits_to_keep() else {}
        outputs = self._model(input_ids=_on_device([tokens]), use_cache=True, **options)
        self._name, self._fed, self._agreed = cache_name(outputs), tokens, len(tokens)
        self._growing = GrowingCache(outputs[self._name], most_positions(self._model))


def _on_device(numbers: Any) -> torch.Tensor:
    return torch.tensor(numbers, device="cpu").to("lazuli")


class Drafts:
    """The draft that the last step ran, as far as the loop has not caught up with it."""

    def __init__(self, drafter: Drafter, longest: int | None, config: GenerationConfig) -> None:
        self._drafter, self._most_tokens = drafter, config.max_length
        self._count = min(longest or _LONGEST_DRAFT, _LONGEST_DRAFT)
        self._ahead: list[int] = []
        self._outputs: Any = None
        self._row = 0

    def is_next(self, tokens: torch.Tensor) -> bool:
        """Whether the last of these has been through the model. If so, `outputs` are its own."""
        if not self._ahead or self._ahead[0] != int(tokens[0, -1]):
            return False
        del self._ahead[0]
        self._row += 1
        return True

    def drop(self, growing: GrowingCache) -> int:
        """Returns how many tokens the next step has to take out of the cache."""
        count, self._ahead = len(self._ahead), []
        growing.count_tokens(-count)
        return count

    def propose(self, tokens: torch.Tensor, most_positions: int | None) -> list[int]:
        limits = [limit for limit in (self._most_tokens, most_positions) if limit is not None]
        if any(tokens.shape[1] + self._count > limit for limit in limits):
            return []
        return self._drafter.propose(tokens[0].tolist(), self._count)

    def hold(self, draft: list[int], outputs: Any) -> None:
        self._ahead, self._outputs, self._row = list(draft), outputs, 0

    def outputs(self) -> Any:
        own = copy.copy(self._outputs)
        own.logits = own.logits[:, self._row : self._row + 1]
        return own
