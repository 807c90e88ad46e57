"""Runs PyTorch/XLA scripts on Lazuli. docs/migrating.md lists what is covered."""

import importlib.util
import sys

from _lazuli.compat import device_name, environment, ranks
from _lazuli.compat.finder import Finder

__all__ = ["install"]


def install() -> None:
    """Makes `import torch_xla` and the device name "xla" lead to Lazuli, in this process."""
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    if "torch_xla" in sys.modules or importlib.util.find_spec("torch_xla") is not None:
        raise ImportError(
            "torch_xla is installed, and lazuli does not shadow it: "
            "pip uninstall torch_xla, or use another environment"
        )
    environment.apply()
    device_name.register()
    ranks.register_process_group()
    sys.meta_path.insert(0, Finder())
