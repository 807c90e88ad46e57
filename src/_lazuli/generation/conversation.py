"""The cache of a model's last generation, for a prompt that goes on from it."""

import dataclasses
import re
import weakref
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from _lazuli.capture.replay import Replay

# With anything else, such as an image, equal tokens need not have equal keys and values.
_TEXT_ONLY = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}
# A prompt that follows cached tokens needs a mask, which doubles the cost of its attention.
_LEAST_SHARE_REUSED = 1 / 8
_ATTENTION = (DynamicLayer, DynamicSlidingWindowLayer)
# Other models with a recurrent state may start it afresh when they are given several tokens.
_RESUME_THEIR_STATE = frozenset(
    {"lfm2", "lfm2_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"}
)


def can_go_on(model: Any, cache: DynamicCache) -> bool:
    """Whether a position's keys and values follow from the tokens up to it, however those came."""
    text = model.config.get_text_config(decoder=True)
    attends = [type(layer) in _ATTENTION for layer in cache.layers]
    return (
        (all(attends) or (any(attends) and text.model_type in _RESUME_THEIR_STATE))
        # These rotary embeddings change with the length of the whole text.
        and not re.search("dynamic|longrope", str(getattr(text, "rope_parameters", "")))
        and getattr(text, "use_bidirectional_attention", None) in (None, False, "vision")
        # Dropout would draw other numbers for a shorter prompt.
        and not any(module.training for module in model.modules())
    )


@dataclasses.dataclass
class Stamp:
    """Of a model, by all that one of its steps reads. Equal stamps mean equal results."""

    replay: weakref.ref[Replay]  # One that has expired may hold what the model has dropped.
    writes: int | None
    config: str  # The masks are made from it outside the step.

    @classmethod
    def of(cls, model: Any, replay: Replay | None) -> "Stamp | None":
        if replay is None:
            return None
        config = repr(vars(model.config.get_text_config(decoder=True)))
        stamp = cls(weakref.ref(replay), replay.capture.stamp(), config)
        return stamp if stamp.writes is not None and stamp.holds() else None

    def holds(self) -> bool:
        """But for the contents of the weights."""
        replay = self.replay()
        return replay is not None and replay.guards.hold() and not replay.capture.is_stale()


def prompt_of(tokens: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor | None:
    """All that decides the cache: tokens, mask and positions, as [3, batch, length] on the CPU."""
    if "attention_mask" not in inputs or not inputs.keys() <= _TEXT_ONLY:
        return None
    mask, positions = inputs["attention_mask"], inputs.get("position_ids")
    rows = (
        tokens,
        torch.ones(tokens.shape, device="cpu") if mask is None else mask,
        torch.arange(tokens.shape[1], device="cpu")[None] if positions is None else positions,
    )
    if any(row.shape[1:] != tokens.shape[1:] for row in rows):
        return None
    return torch.stack([row.cpu().long().expand(tokens.shape) for row in rows])


@dataclasses.dataclass
class Conversation:
    history: torch.Tensor  # As for `prompt_of`, of what the cache holds.
    cache: DynamicCache
    stamp: Stamp

    @classmethod
    def after(
        cls, prompt: torch.Tensor, fed: list[torch.Tensor], cache: DynamicCache, stamp: Stamp
    ) -> "Conversation":
        """`fed` has the tokens that went through the model after the prompt."""
        new = torch.cat([prompt[0, :, :0], *[tokens.cpu() for tokens in fed]], 1)
        positions = prompt[2, :, -1:] + torch.arange(1, new.shape[1] + 1, device="cpu")
        reply = torch.stack([new, torch.ones_like(new), positions])
        return cls(torch.cat([prompt, reply], 2), cache, stamp)

    def cache_for(self, prompt: torch.Tensor) -> DynamicCache | None:
        """The cache, cut back to what the prompt has in common with it. That can be done once."""
        held = self.history.shape[2]
        most = min(held, prompt.shape[2] - 1)
        if prompt.shape[1] != self.history.shape[1]:
            return None
        same = (prompt[..., :most] == self.history[..., :most]).flatten(0, 1).all(0)
        common = int(same.cumprod(0).sum())
        if common < max(1, _LEAST_SHARE_REUSED * prompt.shape[2]):
            return None
        # A recurrent layer masks only a first prompt.
        is_recurrent = any(type(layer) not in _ATTENTION for layer in self.cache.layers)
        if is_recurrent and not prompt[1, :, common:].all():
            return None
        if common < held:
            if not all(_holds_all(layer, held) for layer in self.cache.layers):
                return None
            self.cache.crop(common - held)
        return self.cache


def _holds_all(layer: Any, length: int) -> bool:
    return type(layer) in _ATTENTION and layer.is_initialized and layer.keys.shape[-2] == length
