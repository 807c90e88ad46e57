"""Attention, for Transformers' interface, that reads a cache of ours where it lies.

Such a cache returns its keys and values in order, as any other does, and notes on them where they
come from. Unless the model changes them on their way here, those copies are then never made.
"""

import dataclasses
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from _lazuli.generation.operator import gathered, paged_attention

# Options of `sdpa_attention_forward` that are honoured here.
_KNOWN = {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal"}
_KNOWN |= {"position_bias", "kwargs"}


@dataclasses.dataclass
class Pages:
    """The operands of `paged_attention`."""

    keys: Tensor
    values: Tensor
    slots: Tensor | None
    first: Tensor
    end: Tensor
    needs_mask: bool = True  # Or else the ranges say all.
    was_read: bool = False
    window: int | None = None  # The one that the model has told its attention of.

    def in_order(self) -> tuple[Tensor, Tensor]:
        keys, values = (
            rows.view_as(rows) if self.slots is None else gathered(rows, self.slots)
            for rows in (self.keys, self.values)
        )
        return self.noted_on(keys, values)

    def noted_on(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys.lazuli_pages = self, values  # type: ignore[attr-defined]
        return keys, values

    @staticmethod
    def of(key: Tensor, value: Tensor) -> "Pages | None":
        pages, values = getattr(key, "lazuli_pages", (None, None))
        return pages if values is value else None

    def attend(self, query: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        self.was_read = True
        operands = self.keys, self.values, self.slots, self.first, self.end
        return paged_attention(query, *operands, mask, scale)


def _as_bias(mask: Tensor, position_bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask if position_bias is None else position_bias + mask
    if position_bias is None:
        return torch.where(mask, 0.0, -torch.inf).to(dtype)
    least = max(torch.finfo(dtype).min, torch.finfo(position_bias.dtype).min)
    return torch.where(mask, position_bias, least)


def _sdpa(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    pages = None if torch.compiler.is_dynamo_compiling() else Pages.of(key, value)
    is_plain = not (args or kwargs.get("dropout") or kwargs.get("softcap"))
    if pages is not None and is_plain and not pages.needs_mask:
        if attention_mask is None and kwargs.get("position_bias") is None:
            pages.window = kwargs.get("sliding_window")
            return pages.attend(query, None, kwargs.get("scaling")), None
    elif (
        pages is not None
        and is_plain
        and attention_mask is not None
        and attention_mask.dim() == 4
        and F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
        and not torch.is_autocast_enabled("lazuli")
    ):
        bias = _as_bias(attention_mask, kwargs.get("position_bias"), query.dtype)
        if bias.dtype == query.dtype == key.dtype == value.dtype:
            return pages.attend(query, bias, kwargs.get("scaling")), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)


def serve_as_sdpa() -> None:
    """All other calls go on to Transformers' own function."""
    is_known = inspect.signature(sdpa_attention_forward).parameters.keys() <= _KNOWN
    if is_known and AttentionInterface()["sdpa"] is sdpa_attention_forward:
        AttentionInterface.register("sdpa", _sdpa)
