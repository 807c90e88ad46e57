"""Serves the modules of `torch_xla`."""

import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from types import ModuleType
from typing import Any, NoReturn

from _lazuli.compat.unsupported import known_names, stand_in

VERSION = "2.9.0+lazuli"

_SHARDING = "linear spmd.inputs spmd.marks spmd.mesh spmd.notation spmd.shards spmd.tensor"

# Each module with supported names, and those here whose `__all__` holds them.
_MODULES = {
    "torch_xla": "top_level",
    "torch_xla._XLAC": "native spmd.native",
    "torch_xla._dynamo.dynamo_backend2": "dynamo",
    "torch_xla._internal.tpu": "tpu",
    "torch_xla.amp": "amp",
    "torch_xla.amp.syncfree": "syncfree",
    "torch_xla.backends": "precision",
    "torch_xla.core.xla_env_vars": "variable_names",
    "torch_xla.core.xla_model": "xla_model",
    "torch_xla.debug.metrics": "metrics",
    "torch_xla.debug.model_comparator": "comparator",
    "torch_xla.debug.profiler": "profiler",
    "torch_xla.distributed.data_parallel": "data_parallel",
    "torch_xla.distributed.fsdp": "recomputation",
    "torch_xla.distributed.fsdp.utils": "recomputation linear",
    "torch_xla.distributed.fsdp.wrap": "spmd.wrapping",
    "torch_xla.distributed.parallel_loader": "parallel_loader",
    "torch_xla.distributed.spmd": f"{_SHARDING} spmd.dtensor",
    "torch_xla.distributed.spmd.api": "spmd.dtensor",
    "torch_xla.distributed.spmd.debugging": "spmd.drawing",
    "torch_xla.distributed.spmd.xla_sharded_tensor": "spmd.shards spmd.tensor",
    "torch_xla.distributed.spmd.xla_sharding": _SHARDING,
    "torch_xla.distributed.xla_multiprocessing": "launcher",
    "torch_xla.experimental": "eager",
    "torch_xla.experimental.custom_kernel": "repeats",
    "torch_xla.experimental.distributed_checkpoint": "spmd.planners spmd.manager",
    "torch_xla.experimental.distributed_checkpoint._helpers": "spmd.planners",
    "torch_xla.experimental.distributed_checkpoint.manager": "spmd.manager",
    "torch_xla.experimental.distributed_checkpoint.planners": "spmd.planners",
    "torch_xla.experimental.distributed_checkpoint.util": "spmd.planners",
    "torch_xla.experimental.dynamo_mark_sharding": "spmd.marks",
    "torch_xla.experimental.eager": "eager",
    "torch_xla.experimental.scan": "scan",
    "torch_xla.experimental.scan_layers": "scan",
    "torch_xla.experimental.spmd_fully_sharded_data_parallel": "spmd.fsdp",
    "torch_xla.runtime": "runtime",
    "torch_xla.stablehlo": "stablehlo",
    "torch_xla.test.test_utils": "progress",
    "torch_xla.utils.checkpoint": "recomputation",
    "torch_xla.utils.serialization": "serialization",
    "torch_xla.utils.utils": "utils",
}


class _Release(Distribution):
    """Without a version to read, Lightning takes `torch_xla` for a release before 2.1."""

    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: torch_xla\nVersion: {VERSION}\n"
        return fields if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> NoReturn:
        raise FileNotFoundError(f"lazuli's stand-in for torch_xla has no file {path}")


class Finder(DistributionFinder, Loader):
    def find_distributions(self, context: Any = None) -> Iterable[Distribution]:
        """Only on request: a list of what is installed does not have it."""
        name = getattr(context, "name", None) or ""
        return [_Release()] if name.lower().replace("-", "_") == "torch_xla" else []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in known_names():
            return None
        is_package = any(other.startswith(f"{name}.") for other in known_names())
        return ModuleSpec(name, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        def missing(attribute: str) -> Any:
            if (name := f"{module.__name__}.{attribute}") in known_names():
                return importlib.import_module(name)
            return stand_in(module.__name__, attribute, sys._getframe(1))

        vars(module)["__getattr__"] = missing
        for source in _MODULES.get(module.__name__, "").split():
            contents = importlib.import_module(f"{__package__}.{source}")
            vars(module).update({name: getattr(contents, name) for name in contents.__all__})
