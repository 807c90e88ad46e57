"""PyTorch/XLA's environment variables, as Lazuli's settings."""

import contextlib
import os
import sys

from _lazuli import _C
from _lazuli.compat import ranks
from _lazuli.compat.spmd.mode import is_spmd, use_spmd
from _lazuli.compat.unsupported import refusal
from _lazuli.observe import listener
from _lazuli.observe.causes import CAUSES
from _lazuli.observe.difference import EVICTION, first_difference
from _lazuli.observe.outline import Outline
from _lazuli.observe.places import Place
from _lazuli.settings import Config

# Ignoring one of these would change what a script computes.
_REFUSED = ("XLA_AUTO_SPMD", "XLA_USE_BF16", "XLA_DOWNCAST_BF16")

_config = Config()
_last: dict[Place, Outline] = {}


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false")


def _set(variable: str, setting: str, value: str) -> None:
    try:
        setattr(_config, setting, value)
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


def _print_cause(event: _C.Event) -> None:
    new = Outline(event)
    text = f"compiled {len(event.snapshot)} operators, ended by {new.ending}"
    if old := _last.get(new.ending.place):
        found = EVICTION if event.was_evicted else first_difference(old, new)
        text += f"; the cause is {CAUSES[found.cause].title}: {found.what}"
    _last[new.ending.place] = new
    print("Compilation Analysis:", text, file=sys.stderr)


def _dump_path(path: str) -> str:
    """PyTorch/XLA adds the ordinal. One process alone is found under both names."""
    if ranks.world_size() > 1:
        return f"{path}.{ranks.global_ordinal()}"
    with contextlib.suppress(OSError):
        os.symlink(os.path.basename(path), f"{path}.0")
    return path


def apply() -> None:
    """It runs again at `import torch_xla`, since scripts set these just before that."""
    for variable in filter(_is_on, _REFUSED):
        raise NotImplementedError(refusal(variable))
    if is_spmd():
        use_spmd()
    if notation := os.environ.get("XLA_SAVE_TENSORS_FMT"):
        _set("XLA_SAVE_TENSORS_FMT", "dump_format", "stablehlo" if notation == "hlo" else notation)
    if size := os.environ.get("XLA_COMPILATION_CACHE_SIZE"):
        _set("XLA_COMPILATION_CACHE_SIZE", "cache_size", size)
    if path := os.environ.get("XLA_SAVE_TENSORS_FILE"):
        _config.dump_file = _dump_path(path)
    if _is_on("PT_XLA_DEBUG") or _is_on("PT_XLA_DEBUG_LEVEL"):
        listener.compile_hooks.add(_print_cause)
