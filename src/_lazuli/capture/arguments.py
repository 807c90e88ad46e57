"""Takes a call's arguments apart into tensors, and all that holds them."""

import collections
import enum
import functools
import types
from collections.abc import Container, Hashable
from typing import Any

import numpy as np
import torch

from _lazuli import _C
from _lazuli.capture.natives import ATOMS, native_base
from _lazuli.capture.objects import items_of

_KNOWN_BY_IDENTITY = (type, types.ModuleType, enum.Enum, torch.optim.Optimizer)
# The native types that keep nothing but their items and attributes.
_HOLDERS = frozenset(
    {object, types.SimpleNamespace, tuple, frozenset, slice, list, set, dict}
    | {collections.OrderedDict, collections.defaultdict, collections.deque}
)


def is_on_device(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "lazuli"


def check_dense(tensor: Any, role: str) -> None:
    if tensor.layout != torch.strided or tensor._python_dispatch:
        raise TypeError(
            f"lazuli.capture handles only dense tensors, but {role} is a "
            f"{type(tensor).__name__} with the layout {tensor.layout}"
        )


@functools.lru_cache(maxsize=1024)
def holder_base(cls: type) -> Any:
    """The native type that such an object is made on; None if that may keep more."""
    base = native_base(cls)
    return base if base in _HOLDERS or issubclass(base, tuple) else None


@functools.lru_cache(maxsize=1024)
def slots_of(cls: type) -> dict[str, Any]:
    if issubclass(cls, tuple | slice):
        return {}
    parts = (part for base in cls.__mro__ for part in vars(base).items())
    slots = {name: part for name, part in parts if type(part) is types.MemberDescriptorType}
    return {name: slot for name, slot in slots.items() if name != "__dict__"}


def attributes_of(value: object) -> dict[str, Any]:
    cls: Any = type(value)
    attributes = _C.dict_of(value) if cls.__dictoffset__ else {}
    for name, slot in slots_of(cls).items():
        try:
            attributes = attributes | {name: slot.__get__(value)}
        except AttributeError:
            continue
    return attributes


class Arguments:
    """Two calls with equal signatures have their `tensors` and `holders` in the same order.

    The signature names the `others` by address, so they must outlive whatever it is the key of.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], named: Container[int] = ()):
        """The arguments whose addresses are `named` stand for themselves."""
        self.tensors: list[torch.Tensor] = []
        self.holders: list[object] = []
        self.others: list[object] = []
        self.tensorless: list[object] = []  # The arguments that are objects with no tensor.
        self.size = 0  # The items and attributes that have been looked at.
        self.named = named
        self._places: dict[int, int] = {}
        positional = tuple([self._spell_argument(value) for value in args])
        self.signature = positional, self._spell_keywords(kwargs)

    def followed_by(self, kwargs: dict[str, Any]) -> "Arguments":
        """With more keywords. What it has already is not looked at again."""
        more = Arguments((), {}, self.named)
        more.tensors, more.holders, more.others = self.tensors[:], self.holders[:], self.others[:]
        more._places = self._places.copy()
        more.signature = self.signature[0], self.signature[1] + more._spell_keywords(kwargs)
        return more

    def addresses(self) -> list[int]:
        return [*map(id, self.tensors), *map(id, self.holders)]

    def has(self, value: object) -> bool:
        return id(value) in self._places

    def _spell_keywords(self, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return tuple([(name, self._spell_argument(value)) for name, value in kwargs.items()])

    def _spell_argument(self, value: object) -> Hashable:
        tensors, holders = len(self.tensors), len(self.holders)
        is_named = id(value) in self.named
        spelled = self._name(value) if is_named else self._spell(value, False)
        if len(self.tensors) == tensors and (is_named or len(self.holders) > holders):
            self.tensorless.append(value)
        return spelled

    def _name(self, value: object) -> Hashable:
        # Each look-up of a method makes a new object.
        parts = (value.__self__, value.__func__) if type(value) is types.MethodType else (value,)
        self.others += parts
        return "at", *map(id, parts)

    def _spell(self, value: Any, in_object: bool) -> Hashable:
        kind: Any = type(value)
        if kind is float:
            return kind, value.hex()  # NaN equals itself, and the zeros differ.
        if kind in ATOMS:
            return kind, repr(value) if kind is complex else value
        if id(value) in self._places:
            return self._places[id(value)]
        if isinstance(value, torch.Tensor):
            return self._spell_tensor(value, in_object)
        if kind is tuple:
            return kind, *[self._spell(item, in_object) for item in value]
        if isinstance(value, np.number | np.bool_):
            return kind, value.tobytes()
        if callable(value) or isinstance(value, _KNOWN_BY_IDENTITY):
            return self._name(value)
        base = holder_base(kind)
        if base is None:
            if not in_object and not isinstance(value, Hashable):
                raise TypeError(
                    "a captured function takes nests of tensors and plain values, not "
                    + kind.__name__
                )
            return self._name(value)
        self._places[id(value)] = len(self._places)
        self.holders.append(value)
        items = () if base in (object, types.SimpleNamespace) else items_of(value)
        self.size += len(items)
        spelled = [self._spell(item, in_object) for item in items]
        return (
            kind,
            getattr(value, "maxlen", None) if base is collections.deque else None,
            *spelled,
            self._spell_attributes(value),
        )

    def _spell_attributes(self, value: object) -> Hashable:
        attributes = attributes_of(value)
        self.size += len(attributes)
        return tuple(attributes), *[self._spell(item, True) for item in attributes.values()]

    def _spell_tensor(self, tensor: torch.Tensor, in_object: bool) -> Hashable:
        if not is_on_device(tensor):
            if in_object:
                return self._name(tensor)
            raise TypeError(
                f"a captured function takes tensors on the lazuli device, but got one on "
                f'{tensor.device}; move it with .to("lazuli") before the call'
            )
        self._places[id(tensor)] = len(self._places)
        self.tensors.append(tensor)
        spelled = type(tensor), tensor.shape, tensor.dtype, tensor.is_leaf
        return (*spelled, self._spell_attributes(tensor)) if tensor.__dict__ else spelled
