"""Recipes that build a call's results again, around the tensors of another run."""

import collections
import dataclasses
import types
from collections.abc import Callable, Container, Sequence
from typing import Any, cast

import numpy as np
import torch

from _lazuli import _C
from _lazuli.capture.arguments import (
    Arguments,
    attributes_of,
    check_dense,
    holder_base,
    is_on_device,
    slots_of,
)
from _lazuli.capture.natives import ATOMS, name_of_type
from _lazuli.capture.objects import items_of, put_items
from _lazuli.capture.variables import MISSING


@dataclasses.dataclass
class Parts:
    """What one call's result is made of."""

    results: Sequence[torch.Tensor]
    tensors: Sequence[torch.Tensor]
    holders: Sequence[object]
    built: dict[int, object] = dataclasses.field(default_factory=dict)


Recipe = Callable[[Parts], Any]


class Unrepeatable(Exception):
    """It names a value that no recipe can make."""


def _constant(value: object) -> Recipe:
    return lambda _: value


def _part(kind: str, place: int) -> Recipe:
    return lambda parts: getattr(parts, kind)[place]


class Results:
    """The recipes hold no tensor that a replay makes. `outside` has the addresses of the objects
    that are older than the call."""

    def __init__(self, arguments: Arguments, outside: Container[int]) -> None:
        self.tensors: list[torch.Tensor] = []
        self._outside = outside
        self._recipes: dict[int, Recipe] = {}
        for kind in ("tensors", "holders"):
            for place, value in enumerate(getattr(arguments, kind)):
                self._recipes[id(value)] = _part(kind, place)

    def recipe(self, value: Any) -> Recipe:
        number = id(value)
        if number in self._recipes:
            return self._recipes[number]
        is_fixed = isinstance(value, type | types.ModuleType | np.number | np.bool_ | np.dtype)
        if type(value) in ATOMS or is_fixed or value is MISSING or number in self._outside:
            return _constant(value)
        # What leads back to an object finds it half built.
        self._recipes[number] = lambda parts: parts.built[number]
        make, fill = self._maker(value), self._filler(value)
        # A training step has one for each gradient, and the replay has made it already.
        if fill is None and type(value) is torch.Tensor and is_on_device(value):
            self._recipes[number] = make
            return make

        def build(parts: Parts) -> object:
            if number not in parts.built:
                made = make(parts)
                if parts.built.setdefault(number, made) is made and fill is not None:
                    fill(made, parts)
            return parts.built[number]

        self._recipes[number] = build
        return build

    def _maker(self, value: Any) -> Recipe:
        cls: Any = type(value)
        base = holder_base(cls)
        if isinstance(value, torch.Tensor):
            return self._for_tensor(value)
        if cls is np.ndarray and value.base is None and not value.dtype.hasobject:
            array = value.copy(order="K")
            return lambda _: array.copy(order="K")
        if cls is types.MethodType:
            function, owner = self.recipe(value.__func__), self.recipe(value.__self__)
            return lambda parts: cls(function(parts), owner(parts))
        if base is None:
            raise Unrepeatable(f"a new {name_of_type(cls).removeprefix('builtins.')}")
        if issubclass(base, tuple | frozenset | slice):
            items = [self.recipe(item) for item in items_of(value)]
            if base is slice:
                return lambda parts: slice(*[item(parts) for item in items])
            return lambda parts: base.__new__(cls, [item(parts) for item in items])
        if base is collections.deque and value.maxlen is not None:
            if cls is not base:
                raise Unrepeatable(f"a new {name_of_type(cls)}")
            most = value.maxlen
            return lambda _: collections.deque(maxlen=most)
        # Its `__init__` has had its effect on what it will be given.
        return lambda _: base.__new__(cls)

    def _filler(self, value: Any) -> Callable[[Any, Parts], None] | None:
        is_filled = isinstance(value, list | dict | set | collections.deque)
        items = [self.recipe(item) for item in items_of(value)] if is_filled else []
        is_method = type(value) is types.MethodType
        found = {} if is_method else attributes_of(value)
        attributes = [(name, self.recipe(item)) for name, item in found.items()]
        slots = slots_of(cast(Any, type(value)))

        def fill(made: Any, parts: Parts) -> None:
            if items:
                put_items(made, tuple([item(parts) for item in items]))
            for name, attribute in attributes:
                if name in slots:
                    slots[name].__set__(made, attribute(parts))
                else:
                    _C.dict_of(made)[name] = attribute(parts)

        return fill if items or attributes else None

    def _for_tensor(self, tensor: torch.Tensor) -> Recipe:
        if tensor.is_meta:
            raise Unrepeatable("a meta tensor")
        check_dense(tensor, "a result")
        if not is_on_device(tensor):
            # The storage's own object is its other user.
            is_shared = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2
            if is_shared or tensor.requires_grad or not tensor.untyped_storage().resizable():
                raise Unrepeatable("a CPU tensor that shares memory or needs a gradient")
            original = tensor.clone()
            return lambda _: original.clone()
        if (
            tensor._backward_hooks
            or tensor.retains_grad
            or (tensor.is_leaf and tensor.requires_grad)
        ):
            raise Unrepeatable("a new tensor that is to get a gradient")
        place, cls = len(self.tensors), type(tensor)
        self.tensors.append(tensor)
        if cls is torch.Tensor:
            return _part("results", place)
        return lambda parts: parts.results[place].as_subclass(cls)
