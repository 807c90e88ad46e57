"""A key-value cache whose shapes change only when it runs out of room."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from transformers import cache_utils
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    EncoderDecoderCache,
    StaticCache,
    StaticLayer,
)
from transformers.generation.utils import ALL_CACHE_NAMES

from _lazuli.generation.attention import Pages
from _lazuli.generation.operator import gathered
from _lazuli.settings import Config

# A new capacity costs the time of about two tokens. The room that is not yet used is at most an
# eighth of the cache, or this many positions in the whole batch.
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


def cache_name(inputs: Any) -> str:
    """Releases and models differ in what they call it."""
    return next((name for name in ALL_CACHE_NAMES if inputs.get(name) is not None), "")


def most_positions(model: Any) -> int | None:
    return getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)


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


def can_rewind(cache: Any) -> bool:
    """Whether it holds nothing but keys and values, so that positions can be dropped or shared."""
    return all(map(_is_plain, _own_part(cache).layers))


def _is_plain(layer: Any) -> bool:
    return type(layer) is cache_utils.DynamicLayer or _window_of(layer) is not None


def _window_of(layer: Any) -> int | None:
    is_sliding = type(layer) is cache_utils.DynamicSlidingWindowLayer and layer.sliding_window > 1
    return layer.sliding_window if is_sliding else None


class FixedLayer(StaticLayer):
    """It has room for the positions from `offset` on. It does not count in Python."""

    def __init__(self, window: int | None) -> None:
        super().__init__(max_cache_len=0)
        self.window, self.offset = window, 0
        # Under beam search: for each beam and position, the row of the batch that holds it.
        self.sources: torch.Tensor | None = None
        # XLA would only mask what lies outside a range, which the mask does already.
        self.has_ranges = Config().backend == "cpu"

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        count = keys.shape[-2]
        new = torch.arange(count, device=keys.device) + (self.cumulative_length - self.offset)
        self.cumulative_length.add_(count)
        self.keys.index_copy_(2, new, keys)
        self.values.index_copy_(2, new, values)
        if not self.has_ranges:
            return self.in_order()
        ends = (new + 1).int()[None]
        first = torch.zeros_like(ends) if self.window is None else ends - self.window
        return Pages(*self._rows(), first, ends[:, -1:]).in_order()

    def in_order(self) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values, slots = self._rows()
        return (keys, values) if slots is None else (gathered(keys, slots), gathered(values, slots))

    def _rows(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        if self.sources is None:
            return self.keys, self.values, None
        room = self.keys.shape[-2]
        positions = torch.arange(room, dtype=torch.int32, device=self.keys.device)
        keys, values = (x.transpose(0, 1).flatten(1, 2)[None] for x in (self.keys, self.values))
        return keys, values, self.sources[:, self.offset :] * room + positions

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.keys.shape[-2], self.offset


class GrowingCache:
    """Stands in for the cache that a prompt has filled, and hands its contents back.

    A layer with a sliding window drops what has left it whenever the cache grows. With `beams`,
    no key moves: a table says which beam has written each.
    """

    def __init__(self, original: Any, most_positions: int | None, beams: int = 1) -> None:
        self.original = original
        self._most_positions = most_positions
        own = _own_part(original)
        layers = static_layers(own)
        self._pairs = [
            (theirs, ours)
            for theirs, ours in zip(own.layers, layers, strict=True)
            if ours is not theirs and theirs.is_initialized
        ]
        self._lengths = [int(theirs.get_seq_length()) for theirs, _ in self._pairs]
        self._added = 0
        self._is_ahead = False  # Of the original.
        self._batch = max((theirs.keys.shape[0] for theirs, _ in self._pairs), default=1)
        self._sources = (
            torch.empty(self._batch, 0, dtype=torch.int32, device="cpu") if beams > 1 else None
        )
        self._choose_capacity(1)
        for (theirs, ours), length in zip(self._pairs, self._lengths, strict=True):
            keys, values = (x[..., :length, :] for x in (theirs.keys, theirs.values))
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
            self._has_one_source = beams == self._batch > 1
            if self._has_one_source:
                whole.cross_attention_cache = _padded(original.cross_attention_cache, 0, True)

    @property
    def length(self) -> int:
        return max(self._lengths, default=0) + self._added

    def lacks_room(self, count: int = 1) -> bool:
        return bool(self._pairs) and self.length + count > self.capacity

    def grow(self, count: int = 1) -> None:
        self._choose_capacity(count)
        for (_, ours), length in zip(self._pairs, self._lengths, strict=True):
            end = length + self._added - getattr(ours, "offset", 0)
            self._fill(
                ours, ours.keys[..., :end, :], ours.values[..., :end, :], length + self._added
            )
        self._share()

    def count_tokens(self, count: int = 1) -> None:
        self._added += count
        self._is_ahead = True

    def pad_source(self, length: int) -> int:
        """Pads the keys of an encoder's positions. Returns by how many, which have to be masked."""
        added = -length % _growth_at(length, _LEAST_GROWTH)
        cross = self.original.cross_attention_cache
        if not all(
            type(x) is cache_utils.DynamicLayer and x.get_seq_length() == length
            for x in cross.layers
        ):
            return 0
        self.cache.cross_attention_cache = _padded(cross, added, self._has_one_source)
        return added

    def reorder(self, beams: torch.Tensor) -> None:
        assert self._sources is not None
        self._sources[:, : self.length] = self._sources[beams.cpu(), : self.length]
        self._table.copy_(self._sources)
        self._is_ahead = True

    def hand_back(self) -> None:
        if not self._is_ahead:
            return
        self._is_ahead = False
        self._share(is_final=True)
        for (theirs, ours), length in zip(self._pairs, self._lengths, strict=True):
            if not _is_plain(theirs):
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
        """All that a step overwrites, since a token's keys and values wait for `count_tokens`."""
        layers = _own_part(self.original).layers
        tables = [vars(layer) for layer in layers if not _is_among(layer, _ATTENTION)]
        parts = [table[name] for table in tables for name in table.keys() - {"keys", "values"}]
        return [part for part in tree_leaves(parts) if isinstance(part, torch.Tensor)]

    def _choose_capacity(self, count: int) -> None:
        length = self.length + count
        self._growth = _growth_at(length, _SPARE_POSITIONS // max(self._batch, 1))
        self.capacity = length + -length % self._growth
        # Some models cut their mask out of a table with a row for each position.
        if self._most_positions is not None and length <= self._most_positions:
            self.capacity = min(self.capacity, self._most_positions)
        if self._sources is not None:
            own = torch.arange(self._batch, dtype=torch.int32, device="cpu")[:, None]
            new = own.expand(-1, self.capacity - self._sources.shape[1])
            self._sources = torch.cat([self._sources, new], 1)
            self._table = self._sources.to("lazuli")

    def _fill(self, layer: Any, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        """With those of the last positions."""
        if window := getattr(layer, "window", None):
            layer.offset = max(length - window + 1, 0) // self._growth * self._growth
        before = length - keys.shape[-2] - getattr(layer, "offset", 0)
        padded = [F.pad(x, (0, 0, before, self.capacity - length)) for x in (keys, values)]
        # The rows of all beams are one table for each head.
        outer = 0 if self._sources is None else 1
        layer.keys, layer.values = (
            x.transpose(0, outer).contiguous().transpose(0, outer) for x in padded
        )
        layer.max_cache_len = self.capacity
        if self._sources is not None:
            layer.sources = self._table

    def _share(self, is_final: bool = False) -> None:
        """A dynamic layer never writes its tensors, so it can do with views of ours."""
        self._views = []
        for (theirs, ours), before in zip(self._pairs, self._lengths, strict=True):
            if not _is_plain(theirs):
                continue
            length = before + self._added
            first = max(length - ours.window + 1, 0) if ours.window else 0
            held = slice(first - ours.offset, length - ours.offset)
            states = ours.in_order() if is_final else (ours.keys, ours.values)
            theirs.keys, theirs.values = (x[..., held, :] for x in states)
            if ours.window:
                theirs.cumulative_length = length
            else:
                self._views.append((theirs.keys, theirs.values))


def _growth_at(length: int, least: int) -> int:
    return max(_LEAST_GROWTH, least, 1 << max(length.bit_length() - 4, 0))


def _padded(cache: Any, added: int, has_one_source: bool) -> Any:
    """All beams of one source have the same keys for it, which are then read once."""

    def padded(states: torch.Tensor) -> torch.Tensor:
        own = F.pad(states[:1] if has_one_source else states, (0, 0, 0, added))
        return own.contiguous().expand(len(states), -1, -1, -1)

    shared = copy.copy(cache)
    shared.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in shared.layers:
        if layer.is_initialized:
            layer.keys, layer.values = padded(layer.keys), padded(layer.values)
    return shared


def static_layers(cache: Any) -> list[Any]:
    """Those that hold keys have no room yet. The others are the cache's own."""
    return [layer if _is_among(layer, _FIXED) else _static_twin(layer) for layer in cache.layers]


def _static_twin(layer: Any) -> Any:
    if _is_among(layer, _HYBRID):
        twin = cache_utils.LinearAttentionAndStaticFullAttentionLayer(max_cache_len=0)
        # The two share the tables of recurrent states, which are written in place.
        for name in vars(cache_utils.LinearAttentionLayer()):
            setattr(twin, name, getattr(layer, name))
    else:
        twin = FixedLayer(_window_of(layer))
    twin.is_sliding = layer.is_sliding
    return twin
