"""A lazy-tensor device for PyTorch. Importing this package registers the device `"lazuli"`."""

import torch

from _lazuli import _C, _build
from _lazuli.capture.function import capture
from _lazuli.generation.entry import generate
from _lazuli.sharding.local import from_local
from _lazuli.sharding.mesh import Mesh
from _lazuli.sharding.tensors import shard, sharding
from lazuli import _registration, compat, metrics
from lazuli_compile import (
    FallbackError,
    config,
    explain,
    export_stablehlo,
    load,
    package,
    package_language_model,
    quantize,
    strict,
)

__all__ = [
    "FallbackError",
    "Mesh",
    "capture",
    "compat",
    "config",
    "device",
    "explain",
    "export_stablehlo",
    "from_local",
    "generate",
    "ir",
    "load",
    "metrics",
    "package",
    "package_language_model",
    "quantize",
    "shard",
    "sharding",
    "strict",
    "sync",
]
__version__ = _build.VERSION

_FORMATS = ("text", "dot", "stablehlo")
_PLATFORMS = ("cpu", "cuda", "tpu")

_registration.register()


def device() -> torch.device:
    """The lazuli device."""
    return torch.device("lazuli", 0)


def sync() -> None:
    """Ends this thread's step: runs its pending work, and raises any error that it holds."""
    _C.sync()


def ir(*tensors: torch.Tensor, format: str = "text", platform: str | None = None) -> str:
    """The graph of the work that these tensors wait for; with none, of all pending work.

    With a `platform`, it is the graph that XLA would be given there, whatever this process runs on.
    """
    if platform is not None and platform not in _PLATFORMS:
        platforms = ", ".join(_PLATFORMS)
        raise ValueError(f"lazuli.ir has no platform {platform!r}; the platforms are: {platforms}")
    if format not in _FORMATS:
        formats = ", ".join(_FORMATS)
        raise ValueError(f"lazuli.ir has no format {format!r}; the formats are: {formats}")
    trace = _C.pending_trace(tensors)
    return trace.graph_listing(format, "", False, platform or "") if len(trace) else ""
