"""Observes the Python of a model that is being traced, and stops it before anything opaque."""

import collections
import os
import re
import sys
import types
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from _lazuli.capture.objects import items_of
from _lazuli.capture.observer import Observer
from _lazuli.capture.variables import MISSING, Variable, put_entry

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
# What the tracer's modes and fake tensors do is none of the model's business.
_TRACER = (os.path.dirname(__file__) + os.sep, _TORCH + "_subclasses", _TORCH + "fx/experimental")
_IGNORED_FUNCTIONS = (
    *("__torch_dispatch__", "__torch_function__"),
    *("Dictionary.__init__.<locals>.remove", "finalize.__call__"),  # As its tensors die.
    "lazy_load_decompositions",  # What `vmap` registers here cannot be undone.
)
# torch.compile and torch.func call much C code, but give the tracer the model's own operators.
_TRANSFORMS = (_TORCH + "_dynamo", _TORCH + "_functorch")
_LOCKS = re.compile(r"_thread\.(allocate_lock|lock|RLock)")


class Stop(BaseException):
    """Ends a call that cannot be packaged. A model's `except Exception` lets it through."""


class _Resuming:
    """Python ends all tracing when a trace function raises, and drops that of the frame. This one
    starts it again as it is dropped, so that what `finally` blocks write can be undone too."""

    def __init__(self, frame: types.FrameType) -> None:
        self._frame, self._local, self._global = frame, frame.f_trace, sys.gettrace()

    def __del__(self) -> None:
        sys.settrace(self._global)
        self._frame.f_trace = self._local


class Containers:
    """What all calls of a model have done with lists and dicts from outside."""

    def __init__(self) -> None:
        self.examined: set[int] = set()  # They did more than append to these.
        self._orders: dict[int, tuple[dict[Any, Any], tuple[Any, ...]]] = {}

    def keep_order(self, table: dict[Any, Any]) -> None:
        if id(table) not in self._orders:
            self._orders[id(table)] = table, items_of(table)[: len(table)]

    def restore_orders(self) -> None:
        """An entry that has been deleted and put back is otherwise the last."""
        for table, keys in self._orders.values():
            kept = [key for key in keys if dict.__contains__(table, key)]
            for key in kept if kept != list(items_of(table)[: len(kept)]) else ():
                for value in (MISSING, dict.get(table, key)):
                    put_entry(table, key, None, value)


class ModelObserver(Observer):
    most_array_bytes = sys.maxsize

    def __init__(self, containers: Containers) -> None:
        super().__init__()
        self._containers, self._examined = containers, containers.examined
        self._is_appending = False
        self._appended: set[int] = set()

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Also from a debugger's prompt, where Python would report nothing that could be undone."""
        return sys.call_tracing(super().run, (function, args, kwargs))

    def ignores(self, code: types.CodeType) -> bool:
        return (
            code.co_filename.startswith(_TRACER)
            or code.co_qualname.endswith(_IGNORED_FUNCTIONS)
            or super().ignores(code)
        )

    def obstruct(self, what: str) -> None:
        is_harmless = _LOCKS.search(what) or self.frame.f_code.co_filename.startswith(_TRANSFORMS)
        # After an obstacle, the code that cleans up has to run.
        if not self.obstacle and not is_harmless:
            super().obstruct(what)
            self.frame.f_trace = _Resuming(self.frame)
            raise Stop

    def use_generator(self, name: str) -> None:
        if name != "get_state":  # As `checkpoint` does. A draw is refused as an operator.
            super().use_generator(name)

    def note_write(self, variable: Variable) -> None:
        super().note_write(variable)
        if variable.put is put_entry:
            self._containers.keep_order(variable.args[0])

    def changes(self) -> list[Variable]:
        """A setting that the call has only read has been changed by the tracer."""
        return [v for v in super().changes() if v.put or v.holder is not None or v.place.innermost]

    def affects_calls(self, variable: Variable) -> bool:
        is_log = id(variable.holder) in self._appended - self._examined
        return variable.is_read and not is_log

    def contents(self, container: Any) -> Variable:
        (self._appended if self._is_appending else self._examined).add(id(container))
        return super().contents(container)

    def _is_open(self, container: object) -> bool:
        if id(container) in self.outside:
            self._examined.add(id(container))
        return super()._is_open(container)

    def _call_container(self, owner: Any, name: str, args: Any, keywords: Any) -> None:
        self._is_appending = name == "append" and isinstance(owner, list | collections.deque)
        try:
            super()._call_container(owner, name, args, keywords)
        finally:
            self._is_appending = False

    def _call_memoized(self, function: Any, args: Any, keywords: Any) -> None:
        """The cache outlives the trace, so it has to get real tensors."""
        with _disable_current_modes():
            super()._call_memoized(function, args, keywords)
