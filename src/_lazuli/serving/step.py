"""The model's step on a batch of requests, whose keys and values it reads in their pages."""

import contextlib
import dataclasses
import functools
import logging
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from _lazuli import _C
from _lazuli.capture.arguments import Arguments
from _lazuli.capture.function import Replays
from _lazuli.generation.attention import Pages
from _lazuli.generation.decoding import leaving_little_spare
from _lazuli.observe.loops import generating
from _lazuli.quantization.layers import is_quantized
from _lazuli.serving.pool import GrowingPagedCache, Rows

# A product of floats reads its weight as it lies for up to 4 rows, and packed for more. Once a
# batch has been that large, smaller ones are padded, so that the weights keep one form.
_MOST_ROWS_IN_PLACE, _FEWEST_ROWS_PACKED = 4, 6


@dataclasses.dataclass
class Places:
    """Where the layers of one kind write a batch's tokens, and what each of those sees."""

    written: Tensor
    slots: Tensor
    first: Tensor
    end: Tensor
    window: int | None
    # If given, `slots` count through these rows and then the batch's own tokens. A window is a
    # ring, in which a prompt overwrites what its own first tokens still see.
    earlier: Tensor | None = None


class Batch(PagedAttentionCache):
    """What the model takes for its cache. It is of this class so that no mask is made."""

    def __init__(self, states: dict[int, Any], places: dict[int, Places]) -> None:
        self.states, self.places = states, places
        self.pages: list[tuple[Pages, int | None]] = []  # With the window that each is cut to.

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        at, read = self.places[layer_idx], []
        for rows, new in zip(self.states[layer_idx], (key, value), strict=True):
            if at.earlier is not None:
                read.append(torch.cat([rows.index_select(2, at.earlier), new], 2))
            rows.index_copy_(2, at.written, new)
        keys, values = read or self.states[layer_idx]
        pages = Pages(keys, values, at.slots, at.first, at.end, needs_mask=False)
        self.pages.append((pages, at.window))
        return pages.noted_on(key.view_as(key), value)


class UnreadPages(RuntimeError):
    """The model does not attend as its pages say."""


def forward(model: Any, states: dict[int, Any], places: dict[int, Places], **inputs: Any) -> Tensor:
    batch, wanted = Batch(states, places), inputs.pop("logits_to_keep")
    inputs |= {"cache": batch, "use_cache": False, "attention_mask": None}
    if model._supports_logits_to_keep():
        logits = model(**inputs, logits_to_keep=wanted).logits
    else:
        logits = model(**inputs).logits[:, wanted]
    if not batch.pages or not all(pages.was_read for pages, _ in batch.pages):
        raise UnreadPages("its attention is not plain `sdpa` on the keys that its cache returns")
    if any(pages.window != window for pages, window in batch.pages):
        raise UnreadPages("its attention and its cache have different windows")
    return logits.float()


def why_pages_are_not_read(
    model: Any, cached: dict[int, list[Any]], windows: dict[int, int | None]
) -> str:
    """Records steps, which never run. `cached` has the shapes that each layer gives its cache."""

    def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device="cpu").to("lazuli")

    shapes = [(tuple(shape), dtype) for pair in cached.values() for shape, dtype, _ in pair]
    if any(len(shape) != 4 or dtype != model.dtype for shape, dtype in shapes):
        return "it caches something other than keys and values of its own type"
    states = {
        layer: tuple(zeros(1, shape[1], 1, shape[3], dtype=dtype) for shape, dtype, _ in pair)
        for layer, pair in cached.items()
    }
    try:
        for count in (1, 2):  # A model may make a mask only for a prompt.
            first = zeros(1, 1, dtype=torch.int32)
            places = {at: Places(zeros(count), first, first, first, windows[at]) for at in cached}
            inputs = {name: zeros(1, count) for name in ("input_ids", "position_ids")}
            forward(model, states, places, logits_to_keep=zeros(1), **inputs)
    except (UnreadPages, AttributeError) as error:
        return str(error)
    return ""


class _Captures:
    """A model keeps them from one manager to the next. A copy of it starts without them."""

    def __init__(self, model: Any) -> None:
        name, said = type(model).__name__, list[str]()

        def report(reason: str) -> None:
            if not said:
                said.append(reason)
                logging.getLogger("lazuli").warning(
                    "lazuli: continuous batching runs the Python of %s at each step: %s.",
                    *(name, reason),
                )

        self.replays = Replays(functools.partial(forward, model), report, raises=False)
        self.most_in_place = 0 if is_quantized(model) else _MOST_ROWS_IN_PLACE
        self.fewest_rows = 1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _padded(numbers: np.ndarray, count: int, dtype: type = np.int64) -> Tensor:
    padded: np.ndarray = np.zeros(count, dtype)
    padded[: len(numbers)] = numbers
    return torch.from_numpy(padded).to("lazuli")


class Step:
    """What Transformers' runner takes for the model. Its inputs and the logits are on the host."""

    def __init__(self, model: Any, cache: GrowingPagedCache) -> None:
        self._model, self._cache = model, cache
        self._captures = vars(model).get("_lazuli_batching") or _Captures(model)
        vars(model)["_lazuli_batching"] = self._captures
        self._of_states: tuple[list[int], Arguments] | None = None
        self._states: dict[int, Any] = {}

    def _supports_logits_to_keep(self) -> bool:
        return True

    def __call__(self, **batch: Any) -> Any:
        wanted, count = batch["logits_indices"].numpy(), batch["input_ids"].shape[1]
        decodes = batch["max_length_q"] == 1
        size = self._rounded(count) if decodes else count
        places: dict[int, Places] = {}
        for name, rows in self._cache.rows.items():
            places |= dict.fromkeys(rows.states, self._places(batch, name, rows, size))
        inputs: dict[str, Any] = {
            name: _padded(batch[name][0].numpy(), size)[None]
            for name in ("input_ids", "position_ids")
        }
        inputs["logits_to_keep"] = _padded(wanted, self._rounded(len(wanted)))
        arguments = self._arguments().followed_by({"places": places, **inputs})
        inputs = {"states": self._states, "places": places, **inputs}
        with generating(), contextlib.nullcontext() if decodes else leaving_little_spare():
            # A prompt's length seldom comes again.
            if decodes:
                logits = self._captures.replays.call((), inputs, False, arguments)
            else:
                logits = forward(self._model, **inputs)
            _C.sync()
        return types.SimpleNamespace(logits=logits[:, : len(wanted)].cpu())

    def _rounded(self, count: int) -> int:
        """Each size takes a capture, so there are two in each octave."""
        captures = self._captures
        if count > captures.most_in_place > 0:
            captures.fewest_rows = _FEWEST_ROWS_PACKED
        count = max(count, captures.fewest_rows)
        return count + -count % (1 << max((count - 1).bit_length() - 2, 0))

    def _arguments(self) -> Arguments:
        """The layers' tensors are looked at only when they have grown."""
        counts = [rows.count for rows in self._cache.rows.values()]
        if self._of_states is None or self._of_states[0] != counts:
            self._states = {k: v for x in self._cache.rows.values() for k, v in x.states.items()}
            self._of_states = counts, Arguments((), {"states": self._states})
        return self._of_states[1]

    def _places(self, batch: dict[str, Any], name: str, rows: Rows, size: int) -> Places:
        index, sentinel = rows.allocator.index, rows.allocator.sentinel_index
        queries, keys = batch["cu_seq_lens_q"].numpy(), batch["cu_seq_lens_k"][name].numpy()
        request = np.repeat(np.arange(len(queries) - 1), np.diff(queries))
        tokens = np.arange(len(request))
        end = keys[request + 1] - (queries[request + 1] - 1 - tokens)
        first = (
            keys[request] if rows.window is None else np.maximum(keys[request], end - rows.window)
        )
        read, writes = (batch[key][index].numpy() for key in ("read_index", "write_index"))
        if len(read) == 0:  # No request has a past.
            read = writes if rows.window is None else np.full(len(tokens), sentinel)
        written, slots, earlier = rows.find(writes), rows.find(read), None
        if rows.window is not None:
            is_new = read == sentinel
            if batch["max_length_q"] == 1:
                slots[is_new] = written
            else:
                old = np.append(slots[~is_new], 0)
                earlier = _padded(old, len(old))
                slots[~is_new], slots[is_new] = np.arange(len(old) - 1), len(old) + tokens
        # Only shared pages make the table longer than the pool.
        room = rows.count if len(slots) <= rows.count else 1 << (len(slots) - 1).bit_length()
        return Places(
            _padded(written, size),
            _padded(slots, room, np.int32)[None],
            _padded(first, size, np.int32)[None],
            _padded(end, size, np.int32)[None],
            rows.window,
            earlier,
        )
