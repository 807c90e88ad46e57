"""`torch_xla.debug.profiler`, on `torch.profiler`."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from _lazuli import _C
from _lazuli.compat.steps import mark_step

__all__ = ["StepTrace", "Trace", "start_trace", "stop_trace", "trace_me"]

_running: torch.profiler.profile | None = None


class Trace:
    """A named range in the profile."""

    def __init__(self, name: str, **details: Any) -> None:
        self.name = name
        self._details = ", ".join(f"{key}={value}" for key, value in details.items()) or None
        self._ranges: list[torch.profiler.record_function] = []

    def __enter__(self) -> "Trace":
        self._ranges.append(torch.profiler.record_function(self.name, self._details))
        self._ranges[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._ranges.pop().__exit__(*error)


class StepTrace(Trace):
    """It ends the step, whose run thus falls in the range."""

    def __exit__(self, *error: Any) -> None:
        try:
            mark_step()
        finally:
            super().__exit__(*error)


def trace_me(scope: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with Trace(scope):
                return function(*args, **kwargs)

        return traced

    return decorate


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    global _running
    if _running is not None:
        raise RuntimeError("a trace is already running; call stop_trace() first")
    os.makedirs(log_dir, exist_ok=True)
    profile = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        on_trace_ready=torch.profiler.tensorboard_trace_handler(os.path.abspath(log_dir)),
    )
    profile.start()
    _running = profile


def stop_trace() -> None:
    global _running
    if _running is None:
        raise RuntimeError("no trace is running; call start_trace() first")
    profile, _running = _running, None
    try:
        _C.wait_for_back_end()
    finally:
        profile.stop()
