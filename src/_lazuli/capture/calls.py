"""What a call into C reads. A call of Python needs no rule, since its own frame is traced."""

import contextvars
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from _lazuli import _C
from _lazuli.capture.natives import (
    ATOMS,
    DESCRIPTORS,
    Kind,
    Use,
    getter_of,
    name_of_type,
    native_base,
    use_of,
)
from _lazuli.capture.objects import Objects, Opaque

Args = tuple[Any, ...]
Keywords = dict[str, Any]
_NO_KEYWORDS: Keywords = {}
_MEMOIZED = type(functools.cache(id))
_PYBIND_METHOD = type(vars(_C.Guards)["add"])
_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_OF_THE_CLASS = (types.ClassMethodDescriptorType, types.BuiltinFunctionType)
# These tell where a tensor lies, or reach its memory with no operator.
_RAW_ACCESS = frozenset(
    {"tolist", "numpy", "data_ptr", "const_data_ptr", "untyped_storage", "storage_offset", "set_"}
    | {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "apply_", "map_"}
)
# Methods of containers that only store or drop their arguments, and those that go through them.
_STORING = frozenset({"append", "appendleft", "add", "insert", "send", "setdefault", "get", "pop"})
_MERGING = frozenset({"extend", "extendleft", "update", "__init__"})
_LISTING = frozenset({"keys", "values", "items", "copy", "__iter__", "__reversed__"})
_HASHING = ("__hash__", "deepcopy", "_keep_alive", "_deepcopy_tuple", "__deepcopy__")


def _find_definer(cls: type, name: str, kinds: tuple[type, ...]) -> type | None:
    return next((base for base in cls.__mro__ if type(vars(base).get(name)) in kinds), None)


_definer: Callable[..., type | None] = functools.lru_cache(maxsize=4096)(_find_definer)


class Calls(Objects):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[Use, str]] = {}  # Functions that need no other rule.
        self._getters: set[tuple[Callable[..., Any], Args]] = set()

    def use_generator(self, name: str) -> None:
        """Called before a method of a torch.Generator from outside."""
        raise Opaque("a torch.Generator")

    def differentiate(self) -> None:
        """Called before a backward pass."""

    def setting(self, get: Callable[..., Any], args: Args = ()) -> Any:
        name = getattr(get, "__name__", "a setting").strip("_") + "()"
        return self.read(get, args, None, name, (get, args))

    def read_settings(self) -> None:
        """Those that were asked for are read at the end, when all scoped changes are undone."""
        for get, args in self._getters:
            self.setting(get, args)

    def _are_lasting(self, values: Args) -> bool:
        """Whether a guard can pass them again."""
        return all(
            type(value) in ATOMS
            or id(value) in self.outside
            or (type(value) is tuple and self._are_lasting(value))
            for value in values
        )

    def call(self, function: Any, args: Args, keywords: Keywords = _NO_KEYWORDS) -> None:
        cls = type(function)
        if cls is types.FunctionType:
            return
        if known := self._known.get(id(function)):
            self._use(known[0], args, keywords, known[1])
        elif cls in DESCRIPTORS:
            self._call_method(function, function.__objclass__, args, keywords)
        elif cls in _BOUND:
            self._call_builtin(function, args, keywords)
        elif cls is types.MethodType:
            self.call(function.__func__, (function.__self__, *args), keywords)
        elif cls is _PYBIND_METHOD or cls is staticmethod:
            self.call(function.__func__, args, keywords)
        elif type(self.class_attribute(cls, "__call__")) is not types.WrapperDescriptorType:
            self.call(self.class_attribute(cls, "__call__"), (function, *args), keywords)
        else:
            self._call_object(function, args, keywords)

    def _call_object(self, function: Any, args: Args, keywords: Keywords) -> None:
        """Its `__call__` is native."""
        if isinstance(function, type):
            self._construct(function, args, keywords)
        elif isinstance(function, functools.partial):
            for part in (function.args, function.keywords):
                self.consume(part, is_deep=False)
            self.call(function.func, function.args + args, function.keywords | keywords)
        elif type(function) is _MEMOIZED:
            self._call_memoized(function, args, keywords)
        elif isinstance(function, weakref.ref):
            if id(function) in self.outside:
                self.read(weakref.ref.__call__, (function,), function)
        elif isinstance(function, np.ufunc | type(np.concatenate) | operator.itemgetter):
            self._use(Use.ALL, args, keywords)
        elif isinstance(function, torch.ScriptFunction):
            self._use(Use.OPERATOR, args, keywords)
        else:
            raise Opaque(getattr(function, "__qualname__", f"a {name_of_type(type(function))}"))

    def _construct(self, cls: type, args: Args, keywords: Keywords) -> None:
        self.kind(cls)
        if issubclass(cls, weakref.ref) and args:
            return self.identify(args[0])
        base = native_base(cls)
        if base is not object and "__members__" not in dir(base):  # An enumeration of pybind11's.
            self._call_named(name_of_type(base), cls, args, keywords)

    def _call_memoized(self, function: Any, args: Args, keywords: Keywords) -> None:
        """The cache is filled here, untraced, and the guard is on the answer that it holds."""
        if function.cache_parameters()["maxsize"] == 0:
            return
        if not self._are_lasting((*args, *keywords.values())):
            raise Opaque(f"the cache of {function.__qualname__}")
        function(*args, **keywords)
        get = functools.partial(function, **keywords) if keywords else function
        self.read(get, args, None, function.__name__ + "()", (function, args, *keywords.items()))

    def _call_builtin(self, function: Any, args: Args, keywords: Keywords) -> None:
        owner, name = function.__self__, function.__name__
        module = getattr(function, "__module__", None)
        if (
            module is not None
            and args
            and (base := _definer(type(args[0]), name, (_PYBIND_METHOD,)))
        ):
            self._call_method(function, base, args, keywords)
        elif isinstance(owner, types.ModuleType) or module is not None or owner is None:
            self._call_named(
                f"{module or getattr(owner, '__name__', 'torch')}.{name}", function, args, keywords
            )
        elif isinstance(owner, type) and (base := _definer(owner, name, _OF_THE_CLASS)):
            if issubclass(owner, torch.autograd.Function) and name == "apply":
                for step in ("forward", "setup_context", "backward", "vjp", "jvp"):
                    self.class_attribute(owner, step)
            elif name == "__new__":
                self._call_named(name_of_type(base), function, args[1:], keywords)
            else:
                self._call_named(f"{name_of_type(base)}.{name}", function, args, keywords)
        else:
            base = getattr(function, "__objclass__", _definer(type(owner), name, DESCRIPTORS))
            self._call_method(function, base or type(owner), (owner, *args), keywords)

    def _call_method(self, method: Any, base: type, args: Args, keywords: Keywords) -> None:
        name, owner, rest = method.__name__, args[0] if args else None, args[1:]
        is_outside = id(owner) in self.outside or isinstance(owner, type)
        kind = self.kind(type(owner))
        if name in ("__getattribute__", "__setattr__", "__delattr__"):
            self._call_reflection(name.strip("_").removesuffix("ibute"), args, keywords)
        elif name == "__call__":
            self._call_object(owner, rest, keywords)
        elif name in ("__get__", "__set__") and hasattr(owner, "__objclass__") and rest:
            access = self.attribute if name == "__get__" else self.write_attribute
            access(rest[0], owner.__name__)  # type: ignore[union-attr]
        elif name == "run_backward":
            self.differentiate()
        elif kind is Kind.TENSOR and base is not object:
            self._use(Use.OPERATOR, args, keywords, name)
        elif kind is Kind.CONTAINER and base is not object:
            self._call_container(owner, name, rest, keywords)
        elif isinstance(owner, contextvars.ContextVar):
            self.note_write(self.read(contextvars.ContextVar.get, (owner,), None, owner.name))
        elif isinstance(owner, torch.Generator) and is_outside:
            self.use_generator(name)
        elif name in ("write", "flush") and _is_console(owner):
            pass
        elif name in ("__reduce_ex__", "__reduce__", "__getstate__") and base is object:
            self._read_attributes(owner)
            self.consume(owner, is_deep=False)
        elif base is contextvars.Context and name != "run":
            raise Opaque("a copy of the context")
        elif kind in (Kind.VIEW, Kind.ARRAY) or name == "__next__":
            if name in ("tofile", "dump"):
                raise Opaque("a file")
            self._use(Use.ALL, args, keywords)
        elif is_outside or base is object:
            unbound = vars(base).get(name, method)
            unbound = unbound.__func__ if type(unbound) is _PYBIND_METHOD else unbound
            self._call_named(f"{name_of_type(base)}.{name}", unbound, args, keywords)
        else:  # What made the object was known, so it holds nothing that is not.
            self._use(Use.NONE if name in _STORING else Use.ALL, args, keywords, name)

    def _call_container(self, owner: Any, name: str, args: Args, keywords: Keywords) -> None:
        is_keyed = isinstance(owner, dict) and bool(args)
        if name == "__len__":
            self.length(owner)
        elif name == "__contains__" and args:
            self.contains(owner, args[0])
        elif (name == "__getitem__" and args) or (name == "get" and is_keyed):
            self.item(owner, args[0])
        elif is_keyed and name in ("__setitem__", "__delitem__", "pop", "setdefault"):
            self.write_item(owner, args[0], is_read=name != "__setitem__")
        elif name in _LISTING:
            self.consume(owner, is_deep=False)
        else:
            self.mutate(owner)
            if name in _MERGING:
                self._use(Use.ITEMS, args, _NO_KEYWORDS)
            elif name not in _STORING:
                self._use(Use.ALL, (owner, *args), keywords)

    def _read_attributes(self, owner: object) -> None:
        if id(owner) in self.outside:
            for base in type(owner).__mro__:
                for name, part in vars(base).items():
                    if type(part) is types.MemberDescriptorType:
                        self.attribute(owner, name)
            if type(owner).__dictoffset__:
                self.attribute(owner, "__dict__")
                self.contents(_C.dict_of(owner))

    def _call_named(self, name: str, function: Any, args: Args, keywords: Keywords) -> None:
        module, _, own = name.rpartition(".")
        if name in ("builtins.setattr", "builtins.delattr"):
            # As for the statement: a method in Python may read first, or write elsewhere.
            return self.call(self.class_attribute(type(args[0]), f"__{own}__"), args)
        if module == "builtins" and self._call_reflection(own, args, keywords):
            return
        use = use_of(name)
        if use is Use.GETTER and not keywords and self._are_lasting(args):
            self._getters.add((function, args))
        elif use is Use.SETTER and (get := getter_of(name)) and self._are_lasting(args[:-1]):
            self.note_write(self.setting(get, args[:-1]))
        elif name.endswith("eval_frame.set_eval_frame") and not args[0]:
            pass  # Optimizers keep Dynamo out of their steps.
        elif use in (Use.OPAQUE, Use.SETTER, Use.GETTER):
            raise Opaque(name.removeprefix("builtins."))
        else:
            is_free = type(function) is types.BuiltinFunctionType and function.__module__
            if is_free and id(function) in self.outside:
                self._known[id(function)] = use, own
            self._use(use, args, keywords, own)

    def _call_reflection(self, name: str, args: Args, keywords: Keywords) -> bool:
        if name in ("getattr", "hasattr"):
            self.attribute(args[0], args[1])
        elif name in ("setattr", "delattr"):
            self.write_attribute(args[0], args[1], is_read=name == "delattr")
        elif name == "vars" and args:
            self.attribute(args[0], "__dict__")
        elif name == "dir" and args:
            cls = args[0] if isinstance(args[0], type) else type(args[0])
            for owner in (args[0], *cls.__mro__):
                self.kind(type(owner))
                self._read_attributes(owner)
        elif name == "globals":
            self.adopt(self.frame.f_globals)
        elif name in ("locals", "vars") and not self.frame.f_code.co_freevars:
            pass
        elif name == "id":
            # A table of the call's own, keyed by its tensors, works with any of them.
            if self.frame.f_code.co_name not in _HASHING:
                self.identify(args[0])
        elif name == "print":
            if not _is_console(keywords.get("file")):
                self.consume(keywords["file"])
        else:
            return False
        return True

    def _use(self, use: Use, args: Args, keywords: Keywords, name: str = "") -> None:
        if use is Use.NONE:
            return
        if name in _RAW_ACCESS and args and isinstance(args[0], torch.Tensor):
            self.use_tensor(args[0], name)
        for value in (*args, *keywords.values()):
            if type(value) in ATOMS or type(value) is torch.Tensor:
                continue
            if use is Use.LENGTH:
                self.length(value)
            else:
                self.consume(value, is_deep=use is not Use.ITEMS)
            # As by `map`, or by `iter` with a sentinel.
            is_called = use is Use.ALL or (name == "iter" and len(args) > 1)
            if is_called and callable(value):
                self.call(value, ())
            if name in ("format", "format_map") and isinstance(args[0], str) and "." in args[0]:
                self._read_attributes(value)


def _is_console(file: object) -> bool:
    return file is None or any(
        file is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    )
