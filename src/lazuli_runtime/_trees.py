"""How Python nests a package's tensors, as the JSON that the package stores.

A tree is ["tensor"], ["constant", value], ["tuple" or "list", trees], or ["dict", "namedtuple"
or "record", pairs of a key and a tree]. A record is a dataclass.

An update is what the model does to a list, a dict or a dataclass among its arguments: the path to
that, a key, a tree to assign or None to delete, and the numbers of the tree's outputs.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Tree = list[Any]
Update = list[Any]
CONSTANTS = (type(None), bool, int, float, str)


class Record(dict[str, Any]):
    """Stands for a dataclass, such as Transformers' results, whose class a package cannot hold."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no {name!r}; it has: {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def has_fields(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or (
        isinstance(value, tuple) and hasattr(value, "_asdict")
    )


def items_of(value: Any) -> Mapping[Any, Any] | None:
    """Those of a mapping, a dataclass or a named tuple."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if has_fields(value) else None


def tree_of(value: Any, name: str, array: type, tensors: list[tuple[str, Any]]) -> Tree:
    """Appends each tensor, which is an `array`, with its name."""

    def part(key: Any, item: Any) -> Tree:
        return tree_of(item, f"{name}.{key}" if name else str(key), array, tensors)

    if isinstance(value, array):
        tensors.append((name, value))
        return ["tensor"]
    if type(value) in CONSTANTS:
        return ["constant", value]
    items = items_of(value)
    if items is not None and all(type(key) in CONSTANTS for key in items):
        pairs = [[key, part(key, item)] for key, item in items.items()]
        if isinstance(value, tuple):
            return ["namedtuple", pairs]
        return ["record" if has_fields(value) else "dict", pairs]
    if isinstance(value, (tuple, list)):
        parts = [part(*pair) for pair in enumerate(value)]
        return ["list" if isinstance(value, list) else "tuple", parts]
    raise TypeError(
        f"cannot package {name or 'the result'}, a {type(value).__name__}: a package takes and "
        "returns only tensors, numbers, strings and None, in tuples, lists, dicts and dataclasses"
    )


def matches(tree: Tree, value: Any, array: Any, tensors: list[Any]) -> bool:
    """Appends the value's tensors, in the tree's order."""
    kind = tree[0]
    if kind == "tensor":
        tensors.append(value)
        return isinstance(value, array)
    if kind == "constant":
        return type(value) is type(tree[1]) and repr(value) == repr(tree[1])
    if kind in ("tuple", "list"):
        return (
            isinstance(value, (tuple, list))
            and len(value) == len(tree[1])
            and all(matches(t, v, array, tensors) for t, v in zip(tree[1], value))
        )
    items = items_of(value)
    return (
        items is not None
        and len(items) == len(tree[1])
        and all(k in items and matches(t, items[k], array, tensors) for k, t in tree[1])
    )


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)


def built(tree: Tree, tensors: Iterator[Any]) -> Any:
    kind = tree[0]
    if kind == "tensor":
        return next(tensors)
    if kind == "constant":
        return tree[1]
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(built(part, tensors) for part in tree[1])
    if kind == "namedtuple":
        return _named_tuple(tuple(key for key, _ in tree[1]))(
            *(built(t, tensors) for _, t in tree[1])
        )
    return (Record if kind == "record" else dict)((k, built(t, tensors)) for k, t in tree[1])


def _part_at(value: Any, path: Sequence[Any]) -> Any:
    for key in path:
        items = items_of(value)
        value = (value if items is None else items)[key]
    return value


def apply(updates: Sequence[Update], arguments: Mapping[str, Any], outputs: Sequence[Any]) -> None:
    # One update may move what the path of another leads through.
    containers = [_part_at(arguments, path) for path, *_ in updates]
    for container, (_, key, tree, numbers) in zip(containers, updates):
        has_items = isinstance(container, (Mapping, Sequence))
        if tree is None:
            (operator.delitem if has_items else delattr)(container, key)
            continue
        value = built(tree, (outputs[number] for number in numbers))
        if isinstance(container, list) and key == len(container):
            container.append(value)
        else:
            (operator.setitem if has_items else setattr)(container, key, value)
