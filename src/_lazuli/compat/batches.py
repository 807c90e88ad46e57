"""Moves the tensors in a batch of any structure, and leaves the batch itself as it was."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_Move = Callable[[Any], Any]


def _changed(items: Iterable[tuple[Any, Any]], move: _Move) -> dict[Any, Any]:
    return {key: new for key, old in items if (new := move(old)) is not old}


def _attributes(value: Any) -> dict[str, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    slots = {f.name: getattr(value, f.name) for f in fields if hasattr(value, f.name)}
    return slots | getattr(value, "__dict__", {})


def _rebuilt(value: Any, move: _Move) -> Any:
    kind: Any = type(value)
    if isinstance(value, tuple | set | frozenset):
        moved = _changed(enumerate(value), move)
        parts = [moved.get(i, part) for i, part in enumerate(value)]
        return getattr(kind, "_make", kind)(parts) if moved else value
    if isinstance(value, Mapping) and not isinstance(value, dict) and not _attributes(value):
        moved = _changed(value.items(), move)
        return kind({**value, **moved}) if moved else value
    is_list = isinstance(value, list | deque)
    items = value.items() if isinstance(value, dict) else enumerate(value) if is_list else ()
    moved, attributes = _changed(items, move), _changed(_attributes(value).items(), move)
    if not moved and not attributes:
        return value
    # A constructor may take other arguments than the contents, as `defaultdict`'s does.
    twin = copy.copy(value)
    for key, part in moved.items():
        twin[key] = part
    for name, part in attributes.items():
        object.__setattr__(twin, name, part)  # The class may be frozen.
    return twin


def moved_to(device: Any, batch: Any) -> Any:
    # Each original is held, so that no other object gets its `id`.
    seen: dict[int, tuple[Any, Any]] = {}

    def move(value: Any) -> Any:
        if id(value) not in seen:
            seen[id(value)] = value, value
            if isinstance(value, torch.Tensor | PackedSequence):
                seen[id(value)] = value, value.to(device)
            elif not callable(value) and not isinstance(value, ModuleType):
                seen[id(value)] = value, _rebuilt(value, move)
        return seen[id(value)][1]

    try:
        return move(batch)
    finally:
        seen.clear()  # `move` refers to itself, and would keep the batch until a collection.
