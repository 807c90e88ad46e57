"""A lazy-tensor device for PyTorch. Importing this package registers the device `"lazuli"`."""

import contextlib
from collections.abc import Iterator

import torch

from _lazuli import _C
from _lazuli._C import FallbackError
from _lazuli.observe.listener import explain
from _lazuli.settings import Config
from lazuli import _registration, metrics

__all__ = ["FallbackError", "config", "device", "explain", "ir", "metrics", "strict", "sync"]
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
