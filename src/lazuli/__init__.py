"""A lazy-tensor device for PyTorch. Importing this package registers the device `"lazuli"`."""

import contextlib
import os
from collections.abc import Iterator

import torch

from _lazuli import _C
from _lazuli._C import FallbackError
from _lazuli.observe.listener import explain
from _lazuli.settings import Config
from lazuli import _registration, compat, metrics

__all__ = [
    "FallbackError",
    "compat",
    "config",
    "device",
    "explain",
    "export_stablehlo",
    "ir",
    "metrics",
    "strict",
    "sync",
]
__version__ = "0.1.0"

_FORMATS = ("text", "dot", "stablehlo")

config = Config()
_registration.register()


def device() -> torch.device:
    """The lazuli device."""
    return torch.device("lazuli", 0)


def sync() -> None:
    """Ends the step: runs all pending work, and raises any error that it holds."""
    _C.sync()


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Makes an operator without generated code raise `FallbackError`, on this thread."""
    _C.add_strictness(1)
    try:
        yield
    finally:
        _C.add_strictness(-1)


def ir(*tensors: torch.Tensor, format: str = "text") -> str:
    """The graph of the work that these tensors wait for; with none, of all pending work."""
    if format not in _FORMATS:
        formats = ", ".join(_FORMATS)
        raise ValueError(f"lazuli.ir has no format {format!r}; the formats are: {formats}")
    trace = _C.pending_trace(tensors)
    return trace.graph_listing(format, "", False) if len(trace) else ""


def export_stablehlo(
    exported_program: "torch.export.ExportedProgram", folder: str | os.PathLike[str]
) -> None:
    """Writes a program and its weights in a portable form, which runs without Lazuli."""
    # PyTorch's tracing machinery takes seconds to import.
    from _lazuli.xla.export import export

    export(exported_program).save(folder)
