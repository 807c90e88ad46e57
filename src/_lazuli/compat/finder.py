"""Serves the modules of `torch_xla`, and refuses by name whatever they lack."""

import importlib
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each module, and the one here that holds its contents.
_MODULES = {
    "torch_xla": "top_level",
    "torch_xla._XLAC": "native",
    "torch_xla.amp": "amp",
    "torch_xla.amp.syncfree": "syncfree",
    "torch_xla.core": None,
    "torch_xla.core.xla_model": "xla_model",
    "torch_xla.debug": None,
    "torch_xla.debug.metrics": "metrics",
    "torch_xla.distributed": None,
    "torch_xla.distributed.parallel_loader": "parallel_loader",
    "torch_xla.distributed.xla_backend": None,
    "torch_xla.distributed.xla_multiprocessing": "launcher",
    "torch_xla.runtime": "runtime",
    "torch_xla.stablehlo": "stablehlo",
    "torch_xla.test": None,
    "torch_xla.test.test_utils": "progress",
    "torch_xla.utils": None,
    "torch_xla.utils.utils": "utils",
}


# Libraries that probe for a feature expect the first base of each.
class UnsupportedModule(ImportError, NotImplementedError):
    pass


class UnsupportedName(AttributeError, NotImplementedError):
    pass


def refusal(name: str) -> str:
    return f"{name} is not supported by lazuli; docs/migrating.md lists what is"


class Finder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "torch_xla":
            return None
        if name not in _MODULES:
            raise UnsupportedModule(refusal(name), name=name)
        is_package = any(other.startswith(f"{name}.") for other in _MODULES)
        return ModuleSpec(name, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        def missing(attribute: str) -> ModuleType:
            name = f"{module.__name__}.{attribute}"
            if name not in _MODULES:
                raise UnsupportedName(refusal(name))
            return importlib.import_module(name)

        vars(module)["__getattr__"] = missing
        if source := _MODULES[module.__name__]:
            contents = importlib.import_module(f"{__package__}.{source}")
            vars(module).update({name: getattr(contents, name) for name in contents.__all__})
