"""Finds code of the user's among the functions that a model really calls.

Such code may count on Transformers' own cache, masks and attention shapes.
"""

import enum
import gc
import inspect
import os
import sys
import types
from collections.abc import Container
from typing import Any

import torch
from transformers.cache_utils import Cache

from _lazuli import _C
from _lazuli.capture import observer
from _lazuli.observe.places import LIBRARIES

_PACKAGES = frozenset(
    {"torch", "transformers", "peft", "accelerate", "_lazuli", "lazuli", "lazuli_compile"}
    | {"huggingface_hub", "tokenizers", "numpy", "packaging", "typing_extensions"}
)
# A user's own module may well have such a name. A mock keeps its arguments.
_IF_INSTALLED = (sys.stdlib_module_names - {"unittest"}) | {"kernels"}
_LOOP, _CAPTURE = (os.path.dirname(file) + os.sep for file in (__file__, observer.__file__))
# What these call leaves no frame once it is compiled or captured.
_HIDING = ("_TorchDynamoContext.__call__.", "Captured._call")
_HIDING_FILES = (os.path.join("_dynamo", "eval_frame.py"), os.path.join("capture", "function.py"))
_DEBUGGER = "a debugger keeps it from being observed"


class _Role(enum.Enum):
    LIBRARY = enum.auto()
    USER = enum.auto()
    LOOP = enum.auto()  # It calls the model.
    ASIDE = enum.auto()  # What it calls is no part of the model, as in an import or a log.


_library_files: set[str] = set()  # Those met so far.


def _role(frame: types.FrameType) -> _Role:
    code, file = frame.f_code, frame.f_code.co_filename
    if file.startswith(_LOOP) or code is observer.invoke.__code__:
        return _Role.LOOP
    if file.startswith((_CAPTURE, *observer.IGNORED_FILES)):
        return _Role.ASIDE
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if file.startswith("<") and not file.startswith("<frozen "):
        # Dataclasses and named tuples have generated methods.
        is_known = package.startswith("namedtuple_") or (
            package in _PACKAGES and code.co_name.startswith("__")
        )
    else:
        is_known = package in _PACKAGES or (
            package in _IF_INSTALLED and file.startswith(("<", *LIBRARIES))
        )
    return _Role.LIBRARY if is_known else _Role.USER


def _is_called_by_library(frame: types.FrameType) -> bool:
    caller = frame.f_back
    while caller and _role(caller) is _Role.LIBRARY:
        caller = caller.f_back
    return caller is not None and _role(caller) is _Role.LOOP


def _can_trace() -> bool:
    """At a debugger's prompt, Python reports nothing."""
    earlier, events = sys.gettrace(), list[object]()
    sys.settrace(lambda *event: events.append(event[1]))
    (lambda: None)()
    sys.settrace(earlier)
    return bool(events)


def _arguments(frame: types.FrameType) -> list[Any]:
    names, more, keywords, values = inspect.getargvalues(frame)
    return [values.get(name) for name in (*names, more, keywords) if name]


def _shows_cache(value: Any, rows: int | None) -> bool:
    """A tensor does not if it is a weight, or has one vector for each row of the batch."""
    if isinstance(value, torch.Tensor):
        if rows is None or isinstance(value, torch.nn.Parameter):
            return False
        return value.dim() > 3 or value.shape[:-1].numel() not in (1, rows)
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return any(_shows_cache(part, rows) for part in parts)
    return isinstance(value, Cache)


class Lookout:
    """A context that watches calls, until it has `found` code of the user's, which that names.

    It may allow *blind hooks*: a module's hook or forward whose arguments show nothing of the
    cache. Their shapes are judged only in the step for one token, whose `inputs` it then needs.
    """

    def __init__(self, allows_hooks: bool = False, inputs: dict[str, Any] | None = None) -> None:
        self.found = ""
        self.hooks: set[types.CodeType] = set()
        self._allows_hooks, self._inputs = allows_hooks, inputs
        self._tracer: Any = None

    def start(self) -> None:
        def trace(frame: types.FrameType, event: str, arg: object) -> None:
            if frame.f_code.co_filename not in _library_files:
                self._look_at(frame)

        if not _can_trace():
            self._meet(trace.__code__, False, _DEBUGGER)
        vars(trace)["shares_calls"] = True
        self._tracer, self._earlier, self._collects = trace, sys.gettrace(), gc.isenabled()
        gc.disable()  # Finalizers would pass for part of the model.
        sys.settrace(trace)

    def stop(self) -> None:
        if self._tracer is None:
            return
        if sys.gettrace() in (self._tracer, None):
            sys.settrace(self._earlier)
        else:
            self.found = self.found or _DEBUGGER
        self._tracer = None
        if self._collects:
            gc.enable()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _look_at(self, frame: types.FrameType) -> None:
        code, file = frame.f_code, frame.f_code.co_filename
        if file.endswith(_HIDING_FILES):
            if code.co_qualname.startswith(_HIDING):
                self._meet(code, False, "a part of it is compiled or captured already")
        elif _role(frame) is not _Role.USER:
            if file.startswith("<frozen ") or not file.startswith("<"):
                _library_files.add(file)
        elif _is_called_by_library(frame):
            arguments = _arguments(frame)
            # A signal's handler is given the frame that it interrupts.
            if not any(argument is frame.f_back for argument in arguments):
                what = f"{code.co_name} at {file}:{code.co_firstlineno} could look at the cache"
                self._meet(code, self._is_blind_hook(frame, arguments), what)

    def _is_blind_hook(self, frame: types.FrameType, arguments: list[Any]) -> bool:
        caller, inputs = frame.f_back, self._inputs or {}
        tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        rows = None if self._inputs is None else 1 if tokens is None else len(tokens)
        return (
            self._allows_hooks
            and caller is not None
            and caller.f_globals is vars(torch.nn.modules.module)
            and not _shows_cache(arguments, rows)
        )

    def _meet(self, code: types.CodeType, is_blind_hook: bool, what: str) -> None:
        if is_blind_hook:
            self.hooks.add(code)
        else:
            self.found = what
            self.stop()


class Tripwire(Lookout):
    """Abandons the call before code of the user's starts, but for the blind hooks that it knows.

    Those may start only in a recording, since nothing else can be undone.
    """

    def __init__(
        self, known: Container[types.CodeType] = (), inputs: dict[str, Any] | None = None
    ) -> None:
        super().__init__(True, inputs)
        self._known = known

    def _meet(self, code: types.CodeType, is_blind_hook: bool, what: str) -> None:
        is_final = bool(self.hooks) and not _C.is_capturing()
        if is_blind_hook and (is_final or (code in self._known and _C.is_capturing())):
            self.hooks.add(code)
            return
        self.found = f"its hook {code.co_name} is new, or keeps changing" if is_blind_hook else what
        if is_final:
            raise RuntimeError(
                f"lazuli.generate cannot go on: {what}, and has appeared in a step in which "
                "another hook has had its effect. Install it before you call generate."
            )
        raise observer.Abandoned
