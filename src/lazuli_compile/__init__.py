"""The part of `lazuli` that needs no device, for users of `torch.compile(backend="lazuli")`.

Importing it registers no device, so CUDA or another device stays PyTorch's accelerator.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from _lazuli import _C
from _lazuli._C import FallbackError
from _lazuli.observe.listener import explain
from _lazuli.packages.tensors import TorchArrays
from _lazuli.quantization import libraries as _libraries
from _lazuli.quantization.entry import quantize
from _lazuli.settings import Config
from lazuli_compile import metrics
from lazuli_runtime import Model

__all__ = [
    "FallbackError",
    "config",
    "explain",
    "export_stablehlo",
    "load",
    "metrics",
    "package",
    "package_language_model",
    "quantize",
    "strict",
]

config = Config()
_libraries.install()


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Makes an operator without generated code raise `FallbackError`, on this thread."""
    _C.add_strictness(1)
    try:
        yield
    finally:
        _C.add_strictness(-1)


def export_stablehlo(
    exported_program: "torch.export.ExportedProgram", folder: str | os.PathLike[str]
) -> None:
    """Writes a program and its weights in a portable form, which runs without Lazuli."""
    # PyTorch's tracing machinery takes seconds to import.
    from _lazuli.export.program import export

    export(exported_program).save(folder)


def package(
    model: Any,
    examples: Iterable[Any] | None,
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    targets: str | Iterable[str] | None = None,
    threads: int | None = None,
) -> None:
    """Compiles a module, a function or an `ExportedProgram` into one file that needs no PyTorch.

    Each example is a tuple of arguments, or a dict of keyword arguments, and gives one set of
    shapes. `dynamic_shapes` is as for `torch.export.export`, and defaults to a program's own: the
    package takes every size of each `Dim`. `targets` names the processors, and `threads` the number
    to tune for; both default to this machine's.
    """
    from _lazuli.packages.writing import Options, write

    write(model, examples, path, Options(targets, threads), dynamic_shapes)


def package_language_model(
    model: Any,
    path: str | os.PathLike[str],
    *,
    context: int | None = None,
    targets: str | Iterable[str] | None = None,
    threads: int | None = None,
) -> None:
    """Compiles a decoder of Transformers, which may be quantized, into a package that generates.

    `context` is the most tokens that it can be given: by default the model's own, up to 4,096.
    """
    from _lazuli.language.writing import write

    write(model, path, context, targets, threads)


def load(path: str | os.PathLike[str], *, threads: int | None = None, map: bool = False) -> Model:
    """Opens a package. It holds machine code, so trust it as you would a shared library.

    With `map`, processes share its weights, and the file must not be written while it is open.
    """
    return Model._open(path, TorchArrays(), threads, map)
