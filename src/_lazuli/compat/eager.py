"""`torch_xla.experimental`'s eager mode, in which each operator is a step."""

import contextlib
from collections.abc import Iterator

from _lazuli import _C
from _lazuli.observe import listener
from _lazuli.settings import Config

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]

# The setting that eager mode has replaced, while it is on.
_lazy_bound: object = None


def is_eager_mode() -> bool:
    return _lazy_bound is not None


def eager_mode(enable: bool) -> None:
    global _lazy_bound
    if enable and not is_eager_mode():
        _C.sync()
        _lazy_bound, Config().max_pending_ops = Config().max_pending_ops, 1
        # Many compiles are expected now, and the advice to call `sync()` would not help.
        listener.compile_hooks = listener.compile_hooks - {listener.loops.note_compile}
    elif not enable and is_eager_mode():
        _lazy_bound, Config().max_pending_ops = None, _lazy_bound
        listener.compile_hooks = listener.compile_hooks | {listener.loops.note_compile}


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[bool]:
    before = is_eager_mode()
    eager_mode(enable)
    try:
        yield before
    finally:
        eager_mode(before)
