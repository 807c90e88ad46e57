"""Runs Lazuli's packages on NumPy arrays. It does not import PyTorch."""

from __future__ import annotations

import os

from lazuli_runtime._library import OperandError, inspect, prefix
from lazuli_runtime._model import Language, Model, NumPyArrays, Signature, TensorType

__all__ = [
    "Language",
    "Model",
    "OperandError",
    "Signature",
    "TensorType",
    "inspect",
    "load",
    "prefix",
]


def load(path: str | os.PathLike[str], *, threads: int | None = None, map: bool = False) -> Model:
    """Opens a package. It holds machine code, so trust it as you would a shared library.

    With `map`, processes share its weights, and the file must not be written while it is open.
    """
    return Model._open(path, NumPyArrays(), threads, map)
