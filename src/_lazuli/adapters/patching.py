"""Changes to another library that apply whole or not at all, and never break it."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.metadata
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from _lazuli.adapters.importing import after_import

Function = Callable[..., Any]

_applying = contextvars.ContextVar["Adapter"]("adapter")
# Why each feature that is off is so.
faults: dict[str, str] = {}


@dataclasses.dataclass
class Adapter:
    """Runs `adapt` on `module` once it is imported, if its library has one of `versions`.

    An empty `versions` means any. `adapt` makes its changes with this file's functions, which can
    be undone. Any other change comes last.
    """

    feature: str
    module: str
    versions: str
    adapt: Callable[[Any], object]
    _changes: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    @property
    def _library(self) -> str:
        return self.module.partition(".")[0]

    def install(self) -> None:
        after_import(self.module, self._apply)

    def _apply(self, module: ModuleType) -> None:
        token = _applying.set(self)
        with self.or_withdraw():
            stated = getattr(sys.modules[self._library], "__version__", None)
            version = stated or importlib.metadata.version(self._library)
            if not self.versions or Version(version).base_version in SpecifierSet(self.versions):
                faults.pop(self.feature, None)
                self.adapt(module)
            else:
                self._withdraw(f"has version {version}")
        _applying.reset(token)

    @contextlib.contextmanager
    def or_withdraw(self) -> Iterator[None]:
        """Takes any exception to mean that the library has changed."""
        try:
            yield
        except Exception as error:
            self._withdraw(f"is not as expected ({error!r})")

    def _withdraw(self, reason: str) -> None:
        self._changes.close()
        fault = f"it needs {self._library}{self.versions}, and the installed one {reason}"
        if faults.get(self.feature) != fault:
            faults[self.feature] = fault
            # Not warnings.warn, which under -W error would make the library's import fail.
            logging.getLogger("lazuli").warning("lazuli: %s is off: %s.", self.feature, fault)


def require(feature: str) -> None:
    """For a feature that has no plain path."""
    if feature in faults:
        raise RuntimeError(f"lazuli: {feature} is off: {faults[feature]}")


def keep(patch: contextlib.AbstractContextManager[Any]) -> None:
    """Enters one of `unittest.mock`'s patches, for as long as the adapter applies."""
    _applying.get()._changes.enter_context(patch)


def replace(owner: Any, name: str, replacement: Any) -> None:
    """Sets an attribute. Any module that has imported it from `owner` gets the new one too."""
    original = getattr(owner, name)
    keep(mock.patch.object(owner, name, replacement))
    for module in list(sys.modules.values()) if isinstance(owner, ModuleType) else ():
        # Any ordinary access would load a lazy module.
        is_module = issubclass(type(module), ModuleType)
        names = object.__getattribute__(module, "__dict__") if is_module else {}
        for alias in [alias for alias, value in names.copy().items() if value is original]:
            names[alias] = replacement
            _applying.get()._changes.callback(names.__setitem__, alias, original)


def _decorate(owner: Any, name: str, decorator: Callable[[Function], Function]) -> None:
    held = inspect.getattr_static(owner, name)
    original: Any = held.fget if isinstance(held, property) else getattr(held, "__func__", held)
    new: Any = functools.wraps(original)(decorator(original))
    if isinstance(held, staticmethod | classmethod):
        new = type(held)(new)
    replace(owner, name, held.getter(new) if isinstance(held, property) else new)


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Puts `wrapper(original, ...)` in the place of a function, a method or a property.

    It must take every call that the original does, and mean the same by each name. Its errors
    reach the caller, so where only the result changes, use `amend`.
    """

    def decorator(original: Function) -> Function:
        theirs, ours = inspect.signature(original).parameters.values(), inspect.signature(wrapper)
        for given in ([p for p in theirs if p.default is p.empty], theirs):
            by_position = [p.name for p in given if p.kind <= p.VAR_POSITIONAL]
            by_name = {p.name: p.name for p in given if p.kind > p.VAR_POSITIONAL}
            bound = ours.bind(original, *by_position, **by_name).arguments
        for p in list(ours.parameters.values())[1:]:
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and bound.get(p.name) != p.name:
                raise TypeError(f"{name} takes no {p.name} in its usual place")
        return lambda *args, **kwargs: wrapper(original, *args, **kwargs)

    _decorate(owner, name, decorator)


def amend(owner: Any, name: str, correct: Function) -> None:
    """Makes a function return `correct(result, ...)`, which gets those arguments that it names.

    If that raises, the adapter is withdrawn and the caller gets the original's result.
    """
    adapter, wanted = _applying.get(), list(inspect.signature(correct).parameters)[1:]

    def decorator(original: Function) -> Function:
        signature = inspect.signature(original)
        defaults = {key: signature.parameters[key].default for key in wanted}

        def amended(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with adapter.or_withdraw():
                given = defaults | signature.bind(*args, **kwargs).arguments if wanted else {}
                return correct(result, *(given[key] for key in wanted))
            return result

        return amended

    _decorate(owner, name, decorator)
