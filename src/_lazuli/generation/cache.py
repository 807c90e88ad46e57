"""A key-value cache whose shapes change only when it runs out of room."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, StaticCache

# A new capacity costs the time of about two tokens. The room that is not yet used costs a token at
# most an eighth of its attention, or as much as this many positions do in the whole batch.
_SPARE_POSITIONS = 256
_LEAST_GROWTH = 32

# By exact class: a subclass may hold more than keys and values.
_ATTENTION = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "StaticLayer",
    "StaticSlidingWindowLayer",
)
_HYBRID = tuple(
    f"LinearAttentionAnd{kind}AttentionLayer"
    for kind in ("Full", "SlidingWindow", "StaticFull", "StaticSlidingWindow")
)
_FIXED = ("LinearAttentionLayer", "DummyLayer")


def _is_among(layer: object, names: tuple[str, ...]) -> bool:
    return any(type(layer) is getattr(cache_utils, name, None) for name in names)


def _own_part(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def has_fixed_shapes(cache: Any) -> bool:
    own = _own_part(cache)
    is_recurrent = own.layers and all(_is_among(layer, _FIXED) for layer in own.layers)
    return isinstance(own, StaticCache) or bool(is_recurrent)


def why_unsupported(cache: Any) -> str:
    own = _own_part(cache)
    if type(own) not in (DynamicCache, StaticCache) or own.offloading:
        return f"its cache is {type(own).__name__}" if own is not None else "it uses no cache"
    for layer in own.layers:
        if not _is_among(layer, _ATTENTION + _HYBRID + _FIXED) or getattr(
            layer, "record_past", False
        ):
            return f"its cache has a {type(layer).__name__}"
    return ""


def _contents(layer: Any, length: int) -> list[torch.Tensor]:
    """The keys and values that it holds, which are those of the last positions."""
    return [
        states[..., : min(length, states.shape[-2]), :] for states in (layer.keys, layer.values)
    ]


class GrowingCache:
    """Stands in for the cache that a prompt has filled, and hands its contents back.

    A layer with a sliding window gets the same room as any other, and the mask hides the rest. So
    no layer counts in Python.
    """

    def __init__(self, original: Any, most_positions: int | None) -> None:
        self.original = original
        self._most_positions = most_positions
        own = _own_part(original)
        layers = [
            layer if _is_among(layer, _FIXED) else _static_twin(layer) for layer in own.layers
        ]
        self._pairs = [
            (theirs, ours)
            for theirs, ours in zip(own.layers, layers, strict=True)
            if ours is not theirs and theirs.is_initialized
        ]
        self._lengths = [int(theirs.get_seq_length()) for theirs, _ in self._pairs]
        self._added = 0
        self._capacity = self._capacity_for(max(self._lengths, default=0) + 1)
        for (theirs, ours), length in zip(self._pairs, self._lengths, strict=True):
            keys, values = _contents(theirs, length)
            # Not lazy_initialization, which takes seconds to import Dynamo.
            ours.is_initialized, ours.device, ours.dtype = True, keys.device, keys.dtype
            ours.batch_size, ours.num_heads = keys.shape[:2]
            ours.cumulative_length = torch.full((), length, device=keys.device)
            self._fill(ours, keys, values, length)
        self._share()
        self.cache: Any = StaticCache.__new__(StaticCache)
        Cache.__init__(self.cache, layers=layers)
        if own is not original:
            whole = copy.copy(original)
            whole.self_attention_cache, self.cache = self.cache, whole

    def is_full(self) -> bool:
        return bool(self._pairs) and max(self._lengths) + self._added == self._capacity

    def grow(self) -> None:
        length = self._capacity
        self._capacity = self._capacity_for(length + 1)
        for _, ours in self._pairs:
            self._fill(ours, ours.keys, ours.values, length)
        self._share()

    def count_token(self) -> None:
        self._added += 1

    def hand_back(self) -> None:
        if self._added == 0:
            return
        self._share()
        for (theirs, ours), length in zip(self._pairs, self._lengths, strict=True):
            if type(theirs) is not cache_utils.DynamicLayer:
                new = slice(length, length + self._added)
                theirs.update(ours.keys[..., new, :], ours.values[..., new, :])
        self._lengths, self._added = [length + self._added for length in self._lengths], 0

    def is_mirrored(self) -> bool:
        """Whether the original consists of views of this one, and has not been given others."""
        layers = getattr(self.original, "layers", ())
        return 0 < len(layers) == len(self._views) and all(
            layer.keys is keys and layer.values is values
            for layer, (keys, values) in zip(layers, self._views, strict=True)
        )

    def recurrent_states(self) -> list[torch.Tensor]:
        """All that a step overwrites, since a token's keys and values wait for `count_token`."""
        layers = _own_part(self.original).layers
        tables = [vars(layer) for layer in layers if not _is_among(layer, _ATTENTION)]
        parts = [table[name] for table in tables for name in table.keys() - {"keys", "values"}]
        return [part for part in tree_leaves(parts) if isinstance(part, torch.Tensor)]

    def _capacity_for(self, length: int) -> int:
        batch = max((theirs.keys.shape[0] for theirs, _ in self._pairs), default=1)
        eighth = 1 << max(length.bit_length() - 4, 0)
        growth = max(_LEAST_GROWTH, _SPARE_POSITIONS // max(batch, 1), eighth)
        capacity = -(-length // growth) * growth
        # Some models cut their mask out of a table with a row for each position.
        most = self._most_positions
        return min(capacity, most) if most is not None and length <= most else capacity

    def _fill(self, layer: Any, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        room = (0, 0, length - keys.shape[-2], self._capacity - length)
        layer.keys, layer.values = F.pad(keys, room).contiguous(), F.pad(values, room).contiguous()
        layer.max_cache_len = self._capacity

    def _share(self) -> None:
        """A plain dynamic layer never writes its tensors, so it can do with views of ours."""
        self._views = []
        for (theirs, ours), length in zip(self._pairs, self._lengths, strict=True):
            if type(theirs) is cache_utils.DynamicLayer:
                theirs.keys, theirs.values = _contents(ours, length + self._added)
                self._views.append((theirs.keys, theirs.values))


def _static_twin(layer: Any) -> Any:
    if _is_among(layer, _HYBRID):
        twin = cache_utils.LinearAttentionAndStaticFullAttentionLayer(max_cache_len=0)
        # The two share the tables of recurrent states, which are written in place.
        for name in vars(cache_utils.LinearAttentionLayer()):
            setattr(twin, name, getattr(layer, name))
    else:
        twin = cache_utils.StaticLayer(max_cache_len=0)
    twin.is_sliding = layer.is_sliding
    return twin
