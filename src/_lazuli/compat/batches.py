"""Replaces the tensors in a batch of any structure, and leaves the batch itself as it was."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_Move = Callable[[Any], Any]
_Select = Callable[[Any], bool]


class DataWrapper:
    """A script's own way to take a batch apart, and to put it together again."""

    def get_tensors(self) -> Iterable[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define get_tensors")

    def from_tensors(self, tensors: list[Any]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define from_tensors")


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
    keys = _changed(((key, key) for key in value), move) if isinstance(value, dict) else {}
    if not moved and not attributes and not keys:
        return value
    # A constructor may take other arguments than the contents, as `defaultdict`'s does.
    twin = copy.copy(value)
    for key, part in moved.items():
        twin[key] = part
    if keys:
        entries = [(keys.get(key, key), twin.pop(key)) for key in list(twin)]
        for key, part in entries:
            twin[key] = part
    for name, part in attributes.items():
        object.__setattr__(twin, name, part)  # The class may be frozen.
    return twin


def _walk(root: Any, select: _Select, convert: _Move, rebuild_wrappers: bool) -> Any:
    # Each original is held, so that no other object gets its `id`.
    seen: dict[int, tuple[Any, Any]] = {}

    def move(value: Any) -> Any:
        if id(value) not in seen:
            seen[id(value)] = value, value
            if select(value):
                seen[id(value)] = value, convert(value)
            elif isinstance(value, DataWrapper):
                tensors = [move(tensor) for tensor in value.get_tensors()]
                if rebuild_wrappers:
                    seen[id(value)] = value, value.from_tensors(tensors)
            elif not callable(value) and not isinstance(value, ModuleType | torch.Tensor):
                seen[id(value)] = value, _rebuilt(value, move)
        return seen[id(value)][1]

    try:
        return move(root)
    finally:
        seen.clear()  # `move` refers to itself, and would keep the batch until a collection.


def rewritten(value: Any, select_fn: _Select, fn: _Move) -> Any:
    """`value` with `fn(part)` for each selected part. One that occurs twice is converted once."""
    return _walk(value, select_fn, fn, rebuild_wrappers=True)


def selected(value: Any, select_fn: _Select) -> list[Any]:
    """The parts that `rewritten` would convert, in its order."""
    parts = []

    def note(part: Any) -> Any:
        parts.append(part)
        return part

    _walk(value, select_fn, note, rebuild_wrappers=False)
    return parts


def moved_to(device: Any, batch: Any) -> Any:
    return rewritten(
        batch, lambda x: isinstance(x, torch.Tensor | PackedSequence), lambda x: x.to(device)
    )
