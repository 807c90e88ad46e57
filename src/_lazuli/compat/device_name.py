"""Makes "xla" another name for the lazuli device, and "openxla" for its backend."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from _lazuli import _C
from _lazuli.adapters.patching import Adapter, keep, replace, require, wrap
from _lazuli.versions import TORCH_RELEASES

_saved_location = contextvars.ContextVar[str | None]("location", default=None)


def _is_xla(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "xla"


def _renaming(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Any:
        return function(
            *["lazuli" if _is_xla(value) else value for value in args],
            **{name: "lazuli" if _is_xla(value) else value for name, value in kwargs.items()},
        )

    return renamed


def _start_autocast(
    start: Any, self: Any, device_type: Any, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    """XLA's default is bfloat16. A script may also have the name from `tensor.device.type`."""
    if _is_xla(device_type) or device_type == "lazuli":
        device_type = "lazuli"
        if dtype is None and not torch.is_autocast_enabled(device_type):
            dtype = torch.bfloat16
    start(self, device_type, dtype, *args, **kwargs)


def _restore(storage: Any, location: str) -> Any:
    return storage.to(device=torch.device("lazuli", 0)) if _is_xla(location) else None


def save_as_cpu_tensors(data: Any, file: Any) -> None:
    token = _saved_location.set("cpu")
    try:
        torch.save(data, file)
    finally:
        _saved_location.reset(token)


def _adapt(_: Any) -> None:
    # Dynamo notes Tensor's own methods when it is imported, so that comes first.
    from torch._dynamo.backends import registry

    from _lazuli.backend import compile_graph

    registry.lookup_backend("openxla")
    keep(mock.patch.dict(registry._COMPILER_FNS, openxla=compile_graph))
    # Without this, moving a tensor to where it already is would copy it.
    replace(torch.Tensor, "to", _renaming(torch.Tensor.to))
    wrap(torch.autocast, "__init__", _start_autocast)
    replace(torch.GradScaler, "__init__", _renaming(torch.GradScaler.__init__))
    torch.serialization.register_package(0, lambda _: _saved_location.get(), _restore)
    _C.register_xla_name()


def register() -> None:
    adapter = Adapter('the name "xla"', "torch", TORCH_RELEASES, _adapt)
    adapter.install()
    require(adapter.feature)
