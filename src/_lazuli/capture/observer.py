"""Traces a call instruction by instruction, to learn which Python state it reads and writes."""

import abc
import contextlib
import functools
import gc
import importlib
import inspect
import linecache
import logging
import os
import re
import sys
import traceback
import types
import typing
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.hooks

from _lazuli import _C
from _lazuli.capture.bytecode import accesses_of
from _lazuli.capture.calls import Calls
from _lazuli.capture.natives import ATOMS
from _lazuli.capture.objects import Opaque, put_through
from _lazuli.capture.variables import MISSING
from _lazuli.observe.places import at, place_of
from _lazuli.quantization.packed import Packed
from _lazuli.quantization.stand_in import StandIn
from _lazuli.quantization.weight import Weight

_OURS = os.path.dirname(os.path.dirname(__file__))
# Printing and logging do not count. Imports and the others only fill caches, and Lazuli's own
# bookkeeping is no state of the program's.
IGNORED_FILES = (
    "<frozen importlib",
    "<frozen abc>",
    *(os.path.join(package.__path__[0], "") for package in (importlib, logging)),
    *(inspect.getfile(module) for module in (abc, linecache, traceback, typing, warnings)),
    *(os.path.join(_OURS, name) for name in ("observe", "xla", "counter_rng", "recurrent")),
)
# After any `torch.compile`, Dynamo notes each live module, even a slice of a `ModuleList`.
_IGNORED_CLASSES = ("GenerationTracker.", "ExactWeakKeyDictionary.")
_IGNORED_FUNCTIONS = frozenset(
    function.__code__
    for function in (
        inspect.signature,
        re._compile,  # type: ignore[attr-defined]
        torch.utils.hooks.RemovableHandle.__init__,  # It counts the hooks.
        torch._ops._OpNamespace.__getattr__,
        torch._ops._Ops.__getattr__,
        torch._ops.OpOverloadPacket.__getattr__,
        *(Packed.__torch_function__, StandIn.__new__, Weight.stand_in, Weight.unwritten),
    )
)
# These lie in ignored files, but go on to call the program's own code.
_FORWARDING = ("deprecated.", "_BaseGenericAlias.__call__", "_no_init_or_replace_init")
# The program may compute more for a log that is on.
_ASKING_FOR_LEVEL = frozenset(
    method.__code__
    for cls in (logging.Logger, logging.LoggerAdapter)
    for method in (cls.isEnabledFor, cls.getEffectiveLevel)
)
_CELL_CONTENTS: Any = vars(types.CellType)["cell_contents"]
_put_cell = functools.partial(put_through, _CELL_CONTENTS)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Abandoned(BaseException):
    """A trace function raises it to end a call, which is then undone as far as it can be."""


class Observer(Calls):
    """Observes one call. Afterwards it has the `variables` that the call touched, and `obstacle`
    says why those are not all that it depends on, if they are not.

    A subclass may override `ignores`, `obstruct`, and the methods that begin "Called". A trace
    function that it displaces is still told of calls, if that has the attribute `shares_calls`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.obstacle = ""
        self._is_active = False
        self._is_muted = self._has_seen_start = False
        self._sharer: Any = None
        self._tracers: dict[types.CodeType, Callable[..., Any] | None] = {}
        self._functions_met: set[int] = set()
        self._own_code: set[types.CodeType] = set()  # Of the functions that the call has made.

    def ignores(self, code: types.CodeType) -> bool:
        """Whether to leave such a frame untraced, with all that it calls."""
        if code.co_qualname.startswith(_FORWARDING):
            return False
        is_ignored = code.co_filename.startswith(IGNORED_FILES) or code in _IGNORED_FUNCTIONS
        return is_ignored or code.co_qualname.startswith(_IGNORED_CLASSES)

    def obstruct(self, what: str) -> None:
        """Called before something opaque is used. What it raises reaches the observed code."""
        if not self.obstacle:
            self.obstacle = f"it uses {what}{at(place_of(self.frame))}"

    def compare(self, first: object, second: object) -> None:
        """Called before `first is second`, for two objects of one type."""

    def stop(self) -> None:
        """The rest of the call runs untraced."""
        self._is_active = False
        sys.settrace(self._sharer)

    # Finalizers would run in the middle of the call, as if they were part of it.
    @collector_paused()
    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Of the arguments, only what has been adopted counts as outside."""
        self.adopt(function)
        earlier, enter = sys.gettrace(), self._enter
        self._is_active = True
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants to know before it starts.
        self._sharer = earlier if hasattr(earlier, "shares_calls") else None
        sys.settrace(enter)
        try:
            return invoke(function, args, kwargs)
        finally:
            sys.settrace(earlier if (last := sys.gettrace()) in (enter, None) else last)
            # At a debugger's prompt, Python reports nothing.
            if self._is_active and (last is not enter or not self._has_seen_start):
                self.obstacle = self.obstacle or "a debugger keeps it from being observed"
            self._is_active, self.frame = False, None
            self._tracers = dict.fromkeys(self._tracers)  # They refer to the observer.
            self.read_settings()

    def code_run(self) -> frozenset[types.CodeType]:
        return frozenset(self._tracers)

    def _enter(self, frame: types.FrameType, event: str, arg: object) -> Callable[..., Any] | None:
        if self._is_muted:
            return None
        if self._sharer:
            self._sharer(frame, event, arg)
        code = frame.f_code
        tracer = self._tracers.get(code)
        if tracer is None:
            tracer = self._unmute if self.ignores(code) else self._tracer_for(code)
            self._tracers[code] = tracer
        frame.f_trace, frame.f_trace_lines = tracer, False
        if type(tracer) is types.MethodType:
            self._is_muted = True
            if code in _ASKING_FOR_LEVEL:
                args = tuple(frame.f_locals[name] for name in code.co_varnames[: code.co_argcount])
                self.read(_C.frame_function(frame), args, None, code.co_name + "()")
        else:
            frame.f_trace_opcodes = True
            self.frame = frame
            try:
                self._meet_function(_C.frame_function(frame), code)
            except Exception as error:
                self._fail(error)
            self.frame = None
        return tracer

    def _unmute(self, frame: types.FrameType, event: str, arg: object) -> None:
        self._is_muted = event != "return"

    def _fail(self, error: Exception) -> None:
        """An instruction that is about to raise, as for an unhashable key, may fail here first."""
        self.obstruct(str(error) if type(error) is Opaque else f"what raises {error!r}")

    def _tracer_for(self, code: types.CodeType) -> Callable[..., Any]:
        find = {
            offset: (getattr(self, "_on_" + action), argument, begin, end)
            for offset, (action, argument, begin, end) in accesses_of(code).items()
        }.get
        slots = _C.frame_slots

        def trace(frame: types.FrameType, event: str, arg: object) -> None:
            access = find(frame.f_lasti)
            if access is not None and event == "opcode" and self._is_active:
                handle, argument, begin, end = access
                self.frame = frame
                try:
                    handle(argument, *slots(frame, begin, end))
                except Exception as error:
                    self._fail(error)
                self.frame = None  # It would keep its tensors alive, which autograd can tell.

        return trace

    def _meet_function(self, function: types.FunctionType, code: types.CodeType) -> None:
        is_own = code in self._own_code and id(function) not in self.outside
        if is_own or id(function) in self._functions_met:
            return
        self._functions_met.add(id(function))
        self.adopt(function, None, code.co_name)
        self.attribute(function, "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):  # Without any, the call gave all arguments.
                self.attribute(function, name)
                self.contents(defaults)
        for cell in function.__closure__ or ():
            self.adopt(cell)

    # One method for each action of bytecode.py. It gets the instruction's argument and operands.

    def _on_load_global(self, name: str) -> None:
        if self.entry(self.frame.f_globals, name).before is MISSING:
            self.entry(self.frame.f_builtins, name)

    def _on_store_global(self, name: str) -> None:
        self.note_write(self.entry(self.frame.f_globals, name, is_read=False))

    def _on_delete_global(self, name: str) -> None:
        self.note_write(self.entry(self.frame.f_globals, name))

    def _cell(self, name: str, cell: object, is_read: bool) -> Any:
        identity, traits = (id(cell), "cell_contents"), {"put": _put_cell, "is_read": is_read}
        return self.read(_CELL_CONTENTS.__get__, (cell,), None, name, identity, **traits)

    def _on_load_cell(self, name: str, cell: object) -> None:
        if id(cell) in self.outside:
            self._cell(name, cell, True)

    def _on_store_cell(self, name: str, cell: object, is_read: bool = False) -> None:
        if id(cell) in self.outside:
            self.note_write(self._cell(name, cell, is_read))

    def _on_delete_cell(self, name: str, cell: object) -> None:
        self._on_store_cell(name, cell, is_read=True)

    def _on_load_attribute(self, name: str, owner: object) -> None:
        self.attribute(owner, name)

    def _on_load_super_attribute(self, name: str, owner: object) -> None:
        self.class_attribute(owner if isinstance(owner, type) else type(owner), name, True)

    def _on_store_attribute(self, name: str, owner: object) -> None:
        if id(owner) in self.outside or isinstance(owner, torch.Tensor | type | types.ModuleType):
            self.call(self.class_attribute(type(owner), "__setattr__"), (owner, name, None))

    def _on_delete_attribute(self, name: str, owner: object) -> None:
        self.call(self.class_attribute(type(owner), "__delattr__"), (owner, name))

    def _is_native(self, owner: object, method: str) -> bool:
        cls = type(owner)
        return cls is dict or type(self.class_attribute(cls, method)) is not types.FunctionType

    def _on_load_item(self, _: object, container: object, key: object) -> None:
        if self._is_native(container, "__getitem__"):
            self.item(container, key)

    def _on_load_slice(self, _: object, container: object, start: object, stop: object) -> None:
        self._on_load_item(_, container, slice(start, stop))

    def _on_store_item(self, _: object, value: object, container: object, key: object) -> None:
        if self._is_native(container, "__setitem__"):
            if not isinstance(container, dict):
                self.consume(value, is_deep=not isinstance(container, list))
            self.write_item(container, key)

    def _on_delete_item(self, _: object, container: object, key: object) -> None:
        self.write_item(container, key, is_read=True)

    def _on_contains(self, _: object, key: object, container: object) -> None:
        if self._is_native(container, "__contains__"):
            self.contains(container, key)

    def _on_identify(self, _: object, first: object, second: object) -> None:
        if type(first) is type(second):
            self.compare(first, second)

    def _on_measure(self, _: object, value: object) -> None:
        if id(value) in self.outside:
            self.length(value)

    def _on_iterate(self, _: object, *values: object) -> None:
        for value in values:
            self.consume(value, is_deep=False)

    def _on_consume(self, _: object, *values: object) -> None:
        for value in values:
            self.consume(value)

    def _on_operate(self, is_in_place: bool, left: object, right: object) -> None:
        if is_in_place:
            self.mutate(left)
        # Joining or repeating sequences only copies references.
        is_deep = not all(isinstance(value, tuple | list | int) for value in (left, right))
        self.consume(left, is_deep)
        self.consume(right, is_deep)

    def _on_match_class(self, count: int, subject: object, cls: type, names: Any) -> None:
        self.attribute(cls, "__match_args__")
        for name in (*getattr(cls, "__match_args__", ())[:count], *names):
            self.attribute(subject, name)

    def _on_make_function(self, _: object, code: types.CodeType) -> None:
        self._own_code.add(code)

    def _on_hand_back(self, _: object, value: object) -> None:
        if type(value) not in ATOMS:
            code = self.frame.f_code
            if code in self.drained:
                self.consume(value)
            elif code in self.protocols:
                self.consume(value, is_deep=False)

    def _on_call(self, names: tuple[str, ...], first: Any, second: Any, *args: Any) -> None:
        """The callable comes with its `self`, or with an empty slot."""
        function = second if first is MISSING else first
        if type(function) is not types.FunctionType:
            args = args if first is MISSING or second is MISSING else (second, *args)
            count = len(args) - len(names)
            keywords = dict(zip(names, args[count:], strict=True)) if names else {}
            self.call(function, args[:count], keywords)

    def _on_call_with_names(self, _: object, *operands: Any) -> None:
        self._on_call(operands[-1], *operands[:-1])

    def _on_call_unpacking(
        self, _: object, first: Any, second: Any, args: Any, keywords: Any = None
    ) -> None:
        function, self._has_seen_start = second if first is MISSING else first, True
        self.consume(args, is_deep=False)
        if type(function) is types.FunctionType:
            return
        if not isinstance(args, tuple | list):
            # Only C code sees its items, so it may do anything with them.
            self.consume(args)
            args = ()
        self.call(function, tuple(args), keywords or {})


def invoke(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """In a frame of its own, so that a function that is written in C is seen too."""
    return function(*args, **kwargs)
