"""How an adapter waits for its library, and replaces a part of it."""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Adapter = Callable[[Any], None]


def _adapt(module: ModuleType, adapter: Adapter) -> None:
    """An adapter stops at the first name that its library no longer has."""
    try:
        adapter(module)
    except (AttributeError, KeyError) as error:
        logging.getLogger("lazuli").info("%s has changed, and is left: %r", module.__name__, error)


class _Watcher(MetaPathFinder):
    def __init__(self) -> None:
        self.adapters: dict[str, Adapter] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.adapters:
            return None
        specs = (other.find_spec(name, path, target) for other in sys.meta_path if other != self)
        spec = next(filter(None, specs), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                # A loader may serve other modules too, as that of a zip file does.
                if module.__name__ == name:
                    _adapt(module, self.adapters[name])

            loader.exec_module = execute_and_adapt
        return spec


_watcher = _Watcher()


def after_import(module_name: str, adapter: Adapter) -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.adapters[module_name] = adapter
    if module := sys.modules.get(module_name):
        _adapt(module, adapter)


def replace(owner: Any, name: str, replacement: Any) -> None:
    """Sets an attribute. Whoever has taken it by `from owner import name` gets the new one too."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    for module in list(sys.modules.values()) if isinstance(owner, ModuleType) else ():
        # Any ordinary access would load a lazy module.
        names = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
        if names.get(name) is original:
            names[name] = replacement


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function or a method with `wrapper`, whose first argument is the original."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    replace(owner, name, wrapped)
