"""Values within values, each reached by a path of indices, keys and attribute names."""

import collections
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

from _lazuli import _C
from _lazuli.capture.natives import native_base

Path = tuple[Any, ...]
_SEQUENCES = (tuple, list, collections.deque)
# State is never nested so deeply, and objects may refer to each other.
_MOST_DEPTH = 8


def parts_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    if native_base(type(value)) not in (object, types.SimpleNamespace):
        return {}
    state: Any = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return (attributes or {}) | (slots or {})


def part_at(value: Any, path: Path) -> Any:
    """None if there is no such part."""
    for key in path:
        value = parts_of(value).get(key)
    return value


def with_part(value: Any, path: Path, part: Any) -> Any:
    """Copies whatever lies along the path."""
    if not path:
        return part
    key, parts = path[0], parts_of(value)
    parts[key] = with_part(parts[key], path[1:], part)
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(parts.values())
    if isinstance(value, (*_SEQUENCES, dict)):
        result: Any = copy.copy(value)
        result[key] = parts[key]
    else:
        result = native_base(type(value)).__new__(type(value))  # type: ignore[call-overload]
        for name, each in parts.items():
            object.__setattr__(result, name, each)
    return result


def differences(
    old: Any, new: Any, is_fresh: Callable[[Any], bool], path: Path = ()
) -> Iterator[tuple[Path, Any, Any]]:
    """The innermost parts that differ. An object that is not fresh may count for its identity."""
    if _C.is_same(old, new):
        return
    if type(old) is type(new) and is_fresh(new) and len(path) < _MOST_DEPTH:
        before, after = parts_of(old), parts_of(new)
        if list(before) == list(after) and (before or isinstance(old, (*_SEQUENCES, dict))):
            for key in before:
                yield from differences(before[key], after[key], is_fresh, (*path, key))
            return
    yield path, old, new
