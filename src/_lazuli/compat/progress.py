"""How scripts report progress: `xm.RateTracker`, and `torch_xla.test.test_utils`."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Mapping
from typing import Any

from _lazuli.compat.ranks import global_ordinal
from _lazuli.compat.utils import getenv_as

__all__ = [
    "close_summary_writer", "get_summary_writer", "mp_test", "now", "print_test_update",
    "print_training_update", "write_to_summary",
]  # fmt: skip

_XLA_SMOOTHING = 0.4


class RateTracker:
    """Counts samples. `rate` is since the last call, blended with what that call returned."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        default = getenv_as("RATE_TRACKER_SMOOTHING", float, _XLA_SMOOTHING)
        self._smoothing = default if smooth_factor is None else smooth_factor
        self._started = self._asked = time.perf_counter()
        self._total = self._total_when_asked = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count

    def rate(self) -> float:
        moment = time.perf_counter()
        recent = (self._total - self._total_when_asked) / (moment - self._asked)
        earlier = recent if self._rate is None else self._rate
        self._rate = recent + self._smoothing * (earlier - recent)
        self._asked, self._total_when_asked = moment, self._total
        return self._rate

    def global_rate(self) -> float:
        return self._total / (time.perf_counter() - self._started)


def now(format: str = "%H:%M:%S") -> str:
    return time.strftime(format)


def _print_update(title: str, device: Any, **values: Any) -> None:
    given = [f"{name}={value}" for name, value in values.items() if value is not None]
    print("|", title, f"Device={device}/{global_ordinal()}", *given, f"Time={now()}", flush=True)


def print_training_update(
    device: Any,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    figures = {"Loss": f"{loss:.5f}", "Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_update("Training", device, Epoch=epoch, Step=step, **figures)
    rates = {"examples/sec": rate, "average_examples/sec": global_rate}
    write_to_summary(summary_writer, dict_to_write=rates)


def print_test_update(
    device: Any, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    rounded = None if accuracy is None else f"{accuracy:.2f}"
    _print_update("Test", device, Step=step, Epoch=epoch, Accuracy=rounded)


def get_summary_writer(logdir: str | None) -> Any:
    if not logdir:
        return None
    from torch.utils.tensorboard import SummaryWriter  # It needs the package `tensorboard`.

    return SummaryWriter(logdir)


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, float] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    for name, value in (dict_to_write or {}).items() if summary_writer else ():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer:
        summary_writer.close()


def mp_test(func: Callable[..., Any]) -> Callable[..., None]:
    """Runs a test in a forked process, and fails if that does."""

    @functools.wraps(func)
    def forked(*args: Any, **kwargs: Any) -> None:
        child = multiprocessing.get_context("fork").Process(target=func, args=args, kwargs=kwargs)
        child.start()
        child.join()
        if child.exitcode:
            raise AssertionError(f"the process of {func.__name__} ended with {child.exitcode}")

    return forked
