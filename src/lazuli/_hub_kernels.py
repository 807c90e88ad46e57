"""Lets Hugging Face's `kernels` package accept the device.

Transformers asks it for replacement layers at every `train()` and `eval()` of a pretrained model.
It raises for a device that is not on its list; past that, it finds none and keeps the model's own.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_MODULES = ("kernels._internals.layer.kernelize", "kernels.layer.kernelize")


def _accept_the_device(module: ModuleType) -> None:
    if validate := vars(module).get("_validate_device_type"):
        vars(module)["_validate_device_type"] = lambda name: name == "lazuli" or validate(name)


class _AfterImport(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _MODULES else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_amend(module: ModuleType) -> None:
                execute(module)
                _accept_the_device(module)

            spec.loader.exec_module = execute_and_amend  # type: ignore[method-assign]
        return spec


def register() -> None:
    for name in sys.modules.keys() & _MODULES:
        _accept_the_device(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport())
