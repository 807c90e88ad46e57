"""Calls a function once a module has been imported, which may have happened already."""

import copy
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


class _Watcher(MetaPathFinder):
    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another library's finder may ask all the others too, and must not come back in here.
        if (hooks := self.hooks.pop(name, None)) is None:
            return None
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        finally:
            self.hooks[name] = hooks
        if spec is not None and hasattr(spec.loader, "exec_module"):
            # A loader may serve other modules too, as that of a zip file does.
            loader: Any = copy.copy(spec.loader)
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                for hook in hooks:
                    hook(module)

            spec.loader, loader.exec_module = loader, execute_and_tell
        return spec


_watcher = _Watcher()


def after_import(module_name: str, hook: Hook) -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.hooks.setdefault(module_name, []).append(hook)
    if module := sys.modules.get(module_name):
        hook(module)
