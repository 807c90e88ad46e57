"""Python's object model: the variables that an attribute, an item or a piece of C code reads."""

import collections
import functools
import gc
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from _lazuli import _C
from _lazuli.capture.natives import ATOMS, Kind, is_mutable, kind_of, name_of_type, native_base
from _lazuli.capture.variables import MISSING, Variable, Variables

_NATIVE_ATTRIBUTES = (types.MemberDescriptorType, types.GetSetDescriptorType)
# A tensor's other native attributes follow from its layout, or are views of it.
_TENSOR_STATE = frozenset(
    {"grad", "_grad", "grad_fn", "_grad_fn", "_version", "_base", "retains_grad", "grad_dtype"}
    | {"_backward_hooks", "_post_accumulate_grad_hooks"}
)
_PROTOCOLS = ("__iter__", "__next__", "__reversed__", "__getitem__", "__array__")
_NEVER_WRITTEN: dict[Any, Any] = {}  # So a guard that it decides is never run.
_ALWAYS_OUTSIDE = (type, types.ModuleType)
_CONTAINERS = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque)


class Opaque(Exception):
    """The call depends on something whose state cannot be seen. It says on what."""


def items_of(container: Any) -> tuple[Any, ...]:
    """Whatever a subclass overrides. A dictionary's keys come first, and then its values."""
    if type(container) in (tuple, list, set):  # Guards ask for these before each replay.
        return tuple(container)
    if isinstance(container, slice):
        return container.start, container.stop, container.step
    kind: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    if isinstance(container, dict):
        keys = tuple(kind.__iter__(container))
        return (*keys, *[dict.get(container, key) for key in keys])
    return tuple(kind.__iter__(container))


def put_items(container: Any, items: tuple[Any, ...]) -> None:
    kind: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    kind.clear(container)
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, items)


def _slice_of(items: list[Any], part: slice) -> tuple[Any, ...]:
    return tuple(list.__getitem__(items, part))


def _array_contents(array: Any) -> tuple[Any, ...]:
    array = np.asarray(array)
    return array.tobytes(), array.dtype.str, array.shape, array.strides


def _put_array(array: Any, contents: tuple[Any, ...]) -> None:
    data, dtype, shape, _ = contents
    array[...] = data if isinstance(array, bytearray) else np.frombuffer(data, dtype).reshape(shape)


def _array_layout(array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return array.__array_interface__["data"], array.dtype.str, array.shape, array.strides


def _special_methods(table: dict[str, Any]) -> tuple[Any, ...]:
    """The interpreter calls them with no instruction that names them."""
    special = [(k, v) for k, v in table.items() if k[:2] == "__" == k[-2:] and callable(v)]
    return tuple([part for pair in special for part in pair])


def _local_value(local: threading.local, name: str) -> Any:
    return threading.local.__getattribute__(local, "__dict__").get(name, MISSING)


def _put_local_value(local: threading.local, name: str, value: object) -> None:
    put_attribute(local, name, value, threading.local)


def put_attribute(owner: object, name: str, value: object, base: Any = None) -> None:
    base = base or (type if isinstance(owner, type) else object)
    base.__setattr__(owner, name, value)
    if value is MISSING:  # It may not have been there.
        base.__delattr__(owner, name)


def put_through(descriptor: Any, owner: object, value: object) -> None:
    descriptor.__set__(owner, value)
    if value is MISSING:
        descriptor.__delete__(owner)


def _put_class_attribute(cls: type) -> Callable[..., None]:
    """A class caches its attributes, so its dictionary must not be written directly."""
    return lambda _, name, __, value: put_attribute(cls, name, value)


class Objects(Variables):
    # Comparing more before each replay would take about as long as a model's Python.
    most_array_bytes = 4 << 20

    def __init__(self) -> None:
        super().__init__()
        self._kinds: dict[type, Kind] = {}
        self._class_attributes: dict[tuple[type, str], Any] = {}
        self._plain_attributes: set[tuple[type, str]] = set()  # Only an instance's table has them.
        self._attributes_read: set[tuple[object, str]] = set()
        # Functions and generators whose results go to C, and special methods whose results may.
        self.drained: set[types.CodeType] = set()
        self.protocols: set[types.CodeType] = set()

    def use_tensor(self, tensor: torch.Tensor, name: str) -> None:
        """Called before any tensor's attribute or method is used, if that bypasses operators."""

    def identify(self, value: object) -> None:
        """Called where it matters which object this is, and not only what it holds."""

    def meet_outside(self, value: object) -> None:
        cls = type(value)
        if isinstance(value, type):
            self.kind(value)
        kind = self.kind(cls)  # First, so that the class goes by its own name.
        if is_mutable(cls):
            self.read(type, (value,), value, "__class__")
        if kind is Kind.TENSOR:
            self.meet_tensor(value)  # type: ignore[arg-type]

    def kind(self, cls: type) -> Kind:
        """Every class counts as outside."""
        kind = self._kinds.get(cls)
        if kind is None:
            kind = self._kinds[cls] = kind_of(cls)
            if is_mutable(cls):
                self.adopt(cls, None, cls.__name__)
                self.read(getattr, (cls, "__mro__"), cls, "__bases__")
                table = self._table_of(cls)
                special = self.read(_special_methods, (table,), cls, table=table, is_sequence=True)
                for name, method in zip(special.before[::2], special.before[1::2], strict=True):
                    self.adopt(method, cls, name)
                    if name in _PROTOCOLS and type(method) is types.FunctionType:
                        self.protocols.add(method.__code__)
                for base in cls.__bases__:
                    self.kind(base)
        return kind

    def _table_of(self, owner: object) -> dict[str, Any]:
        if variable := self.variables.get((_C.dict_of, id(owner))):
            return variable.before
        if isinstance(owner, _ALWAYS_OUTSIDE):
            table = _C.dict_of(owner)
            self.adopt(owner, None, table.get("__name__", ""))
            self.adopt(table, owner)
            return table
        return self.read(_C.dict_of, (owner,), owner).before

    def class_attribute(self, cls: type, name: str, is_shadowed: bool = False) -> Any:
        """With `is_shadowed`, the search may start anywhere along the MRO, as for super()."""
        if not is_shadowed and (cls, name) in self._class_attributes:
            return self._class_attributes[cls, name]
        self.kind(cls)
        found = MISSING
        for base in cls.__mro__:
            if is_mutable(base):
                value = self.entry(self._table_of(base), name).before
            else:
                value = vars(base).get(name, MISSING)
            found = value if found is MISSING else found
            if found is not MISSING and not is_shadowed:
                break
        self._class_attributes[cls, name] = found
        return found

    def attribute(self, owner: Any, name: str) -> None:
        cls = type(owner)
        is_outside = id(owner) in self.outside
        key = id(owner) if is_outside else cls, name
        if key in self._attributes_read:
            return
        if is_outside and (cls, name) in self._plain_attributes:
            self._attributes_read.add(key)
            self.entry(self._table_of(owner), name)
        elif cls is super:
            self.class_attribute(owner.__self_class__, name, is_shadowed=True)
        elif cls is types.MethodType:
            self.attribute(owner.__func__, name)
        elif issubclass(cls, torch.Tensor) and name in _TENSOR_STATE:
            self.use_tensor(owner, name)
        elif not is_outside and issubclass(cls, _ALWAYS_OUTSIDE):
            self._table_of(owner)
            self.attribute(owner, name)
        else:
            self._attributes_read.add(key)
            found = self.class_attribute(cls, name)
            own = self._own_attribute(owner, name, found, is_read=True) if is_outside else None
            last = self.class_attribute(cls, "__getattr__") if found is MISSING else MISSING
            if issubclass(cls, type):
                self.class_attribute(owner, name)
            elif callable(last) and type(last) is not types.FunctionType:
                self.call(last, (owner, name))  # As in `__getattr__ = dict.__getitem__`.
            elif own is not None and own.table is not None and not issubclass(cls, tuple):
                self._plain_attributes.add((cls, name))

    def write_attribute(self, owner: Any, name: str, is_read: bool = False) -> None:
        found = self.class_attribute(type(owner), name)
        if isinstance(owner, _ALWAYS_OUTSIDE):
            self._table_of(owner)
        if isinstance(owner, torch.Tensor) and name in _TENSOR_STATE:
            self.use_tensor(owner, name)
        elif id(owner) in self.outside and (
            variable := self._own_attribute(owner, name, found, is_read)
        ):
            self.note_write(variable)

    def _own_attribute(self, owner: Any, name: str, found: Any, is_read: bool) -> Variable | None:
        cls = type(owner)
        kind, is_native = self.kind(cls), type(found) in _NATIVE_ATTRIBUTES
        if is_native and found.__objclass__ is object:
            return self.read(type, (owner,), owner, name)
        if isinstance(owner, threading.local) and not is_native:
            if name == "__dict__":
                raise Opaque("the table of a threading.local")
            traits = {"put": _put_local_value, "is_read": is_read}
            return self.read(_local_value, (owner, name), owner, name, (id(owner), name), **traits)
        if name == "__dict__" and cls.__dictoffset__:
            self._table_of(owner)
            return self.variables.get((_C.dict_of, id(owner)))
        if is_native:
            return self._native_attribute(owner, name, found, kind, is_read)
        if type(found) is property:
            if found.fget is not None and type(found.fget) is not types.FunctionType:
                self.call(found.fget, (owner,))
        elif kind is Kind.CONTAINER and isinstance(owner, tuple):
            self.contents(owner)
        elif kind is Kind.OPAQUE and not callable(found) and not cls.__dictoffset__:
            raise Opaque(f"a {name_of_type(cls)}")
        if not cls.__dictoffset__ or hasattr(type(found), "__set__"):
            return None
        variable = self.entry(self._table_of(owner), name, is_read)
        if isinstance(owner, type):
            variable.put = _put_class_attribute(owner)
        return variable

    def _native_attribute(
        self, owner: Any, name: str, descriptor: Any, kind: Kind, is_read: bool
    ) -> Variable | None:
        is_slot = type(descriptor) is types.MemberDescriptorType
        if not is_slot and kind is Kind.TENSOR:
            return None
        if not is_slot and kind is Kind.ARRAY and name not in ("shape", "ndim", "dtype", "size"):
            return self._array(owner)
        if kind is Kind.OPAQUE and descriptor.__objclass__ is native_base(type(owner)):
            raise Opaque(f"a {name_of_type(type(owner))}")

        traits = {
            "put": functools.partial(put_through, descriptor),
            "is_read": is_read or not is_slot,
        }
        return self.read(descriptor.__get__, (owner,), owner, name, (id(owner), name), **traits)

    def call(self, function: Any, args: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def contents(self, container: Any) -> Variable:
        """Of a container from outside."""
        if variable := self.variables.get((items_of, id(container))):
            return variable
        variable = self.read(items_of, (container,), container, is_sequence=True)
        items, keys = variable.before, range(len(variable.before))
        if isinstance(container, dict):
            keys = ("",) * (len(items) // 2) + items[: len(items) // 2]
            # An OrderedDict's order is no part of its version.
            is_ordered = isinstance(container, collections.OrderedDict) and len(container) > 1
            variable.table = None if is_ordered else container
        for key, item in zip(keys, items, strict=True):
            self.adopt(item, container, key)
        if isinstance(container, tuple | frozenset | slice):
            variable.table = _NEVER_WRITTEN
        else:
            variable.put = put_items
        return variable

    def _is_open(self, container: object) -> bool:
        """Whether it is from outside, and not yet covered as a whole."""
        return id(container) in self.outside and (items_of, id(container)) not in self.variables

    def length(self, value: Any) -> None:
        if self._is_open(value):
            kind = self.kind(type(value))
            if kind is Kind.CONTAINER and not isinstance(value, slice):
                table = value if isinstance(value, dict) else None
                base: Any = dict if isinstance(value, dict) else native_base(type(value))
                self.read(base.__len__, (value,), value, table=table)
            elif isinstance(value, np.ndarray) and value.size > 1:
                self.attribute(value, "shape")
            else:
                self.consume(value, is_deep=False)

    def item(self, container: Any, key: Any) -> None:
        """Reading one item reads no other."""
        if not self._use_key(container, key) or not self._is_open(container):
            return
        if isinstance(container, dict):
            self.entry(container, key)
        elif isinstance(container, list) and type(key) is slice:
            identity = id(container), (key.start, key.stop, key.step)
            items = self.read(
                _slice_of, (container, key), container, key, identity, is_sequence=True
            )
            for item in items.before:
                self.adopt(item, container, key)
        elif isinstance(container, (list, collections.deque)) and type(key) is int:
            get = (list if isinstance(container, list) else collections.deque).__getitem__
            self.read(get, (container, key), container, key, (id(container), key))
        elif type(container) is np.ndarray and _is_basic_index(key):
            self.read(_array_layout, (container,), container)
            index = key if type(key) is tuple else (key,)
            part = container[index if ... in index else (*index, ...)]
            self.adopt(part, container, key)
            self._array(part)
        else:
            self.consume(container, is_deep=False)

    def write_item(self, container: Any, key: Any, is_read: bool = False) -> None:
        if not self._use_key(container, key):
            return
        if isinstance(container, dict) and self._is_open(container):
            self.note_write(self.entry(container, key, is_read))
        else:
            self.mutate(container)

    def mutate(self, container: Any) -> None:
        """C code is about to write it."""
        if id(container) in self.outside:
            self.consume(container, is_deep=False)
            for get in (items_of, _array_contents):
                if variable := self.variables.get((get, id(container))):
                    self.note_write(variable)

    def contains(self, container: Any, key: Any) -> None:
        self._use_key(container, key)
        if not isinstance(container, (dict, set, frozenset)):
            self.consume(container)
        elif self._is_open(container) and not isinstance(container, frozenset):
            table = container if isinstance(container, dict) else None
            get = set.__contains__ if table is None else dict.__contains__
            self.read(
                get, (container, key), container, key, (get, id(container), key)
            ).table = table

    def _use_key(self, container: object, key: object) -> bool:
        """Returns whether the container is from outside."""
        is_outside = id(container) in self.outside
        if type(key) not in ATOMS:
            self.consume(key)
            if is_outside:
                self._identify_key(key)
        return is_outside

    def _identify_key(self, key: object) -> None:
        if type(key) not in ATOMS:
            self.identify(key)
            for part in key if isinstance(key, tuple) else ():
                self._identify_key(part)

    def _array(self, array: Any) -> Variable:
        view = np.asarray(array)
        if view.dtype.hasobject:
            raise Opaque("a NumPy array of objects")
        if view.nbytes > self.most_array_bytes:
            raise Opaque(f"more than {self.most_array_bytes >> 20} MiB of an array")
        return self.read(_array_contents, (array,), array, put=_put_array)

    def consume(self, value: Any, is_deep: bool = True) -> None:
        """C code is about to read its items and, if `is_deep`, theirs too."""
        if type(value) in ATOMS:
            return
        waiting, seen = [value], set()
        while waiting:
            value = waiting.pop()
            if type(value) in ATOMS or id(value) in seen:
                continue
            kind = self.kind(type(value))
            if kind is not Kind.TENSOR:
                seen.add(id(value))
                parts = self._parts_of(value, kind, is_deep)
                waiting += parts if is_deep or kind is Kind.VIEW else ()

    def _parts_of(self, value: Any, kind: Kind, is_deep: bool) -> Iterable[object]:
        is_outside = id(value) in self.outside
        if kind is Kind.CONTAINER:
            return self.contents(value).before if is_outside else items_of(value) if is_deep else ()
        if kind is Kind.ARRAY and is_outside:
            self._array(value)
        elif kind is Kind.OPAQUE and is_outside:
            is_iterator = hasattr(type(value), "__next__") and not hasattr(value, "closed")
            raise Opaque("an iterator" if is_iterator else f"a {name_of_type(type(value))}")
        elif type(value) is types.FunctionType:
            self.drained.add(value.__code__)
        elif type(value) is types.GeneratorType:
            self.drained.update([value.gi_code] if is_deep else [])
        elif isinstance(value, types.SimpleNamespace):
            return [self._table_of(value) if is_outside else vars(value)]
        elif kind is Kind.VIEW or (kind is Kind.OPAQUE and hasattr(type(value), "__next__")):
            return gc.get_referents(value)
        return ()


def _is_basic_index(key: object) -> bool:
    """Whether NumPy answers it with a view."""
    parts = key if type(key) is tuple else (key,)
    return all(isinstance(p, slice | np.integer) or type(p) is int or p is ... for p in parts)
