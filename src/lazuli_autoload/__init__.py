"""Registers the device in the child processes of `python -m lazuli`, when they import PyTorch.

PyTorch calls `load` in every process, so this imports nothing of Lazuli's until it is asked to.
"""

import importlib
import os
import sys

_VARIABLE = "_LAZULI_IN_CHILDREN"


def enable_in_children() -> None:
    os.environ[_VARIABLE] = "1"


def load() -> None:
    # One of Lazuli's own packages may be what is importing PyTorch, and is then half made.
    is_importing = sys.modules.keys() & {"lazuli", "_lazuli", "lazuli_compile"}
    if os.environ.get(_VARIABLE) and not is_importing:
        importlib.import_module("lazuli")
