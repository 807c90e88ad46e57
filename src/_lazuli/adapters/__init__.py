"""Teaches the device to libraries that keep their own list of devices. One file serves one library.

An adapter runs when the user imports its library, and imports none itself.
"""

import importlib
import pkgutil


def install() -> None:
    """Installs the `ADAPTERS` of each file here."""
    for file in pkgutil.iter_modules(__path__):
        for adapter in getattr(importlib.import_module(f"{__name__}.{file.name}"), "ADAPTERS", ()):
            adapter.install()
