"""`torch_xla.utils.utils`."""

import itertools
import os
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from _lazuli.compat.batches import DataWrapper, selected
from _lazuli.compat.batches import rewritten as for_each_instance_rewrite

__all__ = [
    "DataWrapper", "FnDataGenerator", "SampleGenerator", "TimedScope", "TmpFolder", "as_list",
    "check_env_flag", "eprint", "for_each_instance", "for_each_instance_rewrite", "getenv_as",
    "timed",
]  # fmt: skip


class SampleGenerator:
    """A loader of made-up data: one batch, `sample_count` times in each pass."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._count = data, sample_count
        self._batches = itertools.repeat(data, sample_count)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return SampleGenerator(self._data, self._count)

    def __next__(self) -> Any:
        return next(self._batches)

    next = __next__


class FnDataGenerator:
    """A loader of `count` made-up batches, each with `func` of it as its target."""

    def __init__(
        self,
        func: Callable[[Any], Any],
        batch_size: int,
        gen_tensor: Callable[..., Any],
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        self._arguments = func, batch_size, gen_tensor, dims, count
        inputs = (gen_tensor(batch_size, *(dims or [1])) for _ in range(count))
        self._batches = ((data, func(data)) for data in inputs)

    def __len__(self) -> int:
        return self._arguments[-1]

    def __iter__(self) -> Iterator[Any]:
        return FnDataGenerator(*self._arguments)

    def __next__(self) -> Any:
        return next(self._batches)

    next = __next__


class TmpFolder:
    """The folder `name` lasts as long as this object."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, self.name, ignore_errors=True)


def as_list(t: Any) -> Any:
    return t if isinstance(t, list | tuple) else [t]


def for_each_instance(
    value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]
) -> None:
    for part in selected(value, select_fn):
        fn(part)


def check_env_flag(name: str, default: str = "") -> bool:
    text = os.environ.get(name, default)
    return int(text) > 0 if text.isdigit() else text == "true"


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    if name not in os.environ:
        return defval
    return type(int(os.environ[name]) if type is bool else os.environ[name])


def eprint(*args: Any, **kwargs: Any) -> None:
    print(*args, file=sys.stderr, **kwargs)


class TimedScope:
    """Prints the time that its block took. With no `printfn`, it does so only under DEBUG=1."""

    def __init__(self, msg: str = "", printfn: Callable[[str], Any] | None = eprint) -> None:
        self._title = msg
        self._print = printfn or (eprint if check_env_flag("DEBUG") else None)

    def __enter__(self) -> "TimedScope":
        self._started = time.perf_counter()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._print:
            self._print(f"{self._title}{(time.perf_counter() - self._started) * 1e3:.3f}ms")


def timed(
    fn: Callable[[], Any], msg: str = "", printfn: Callable[[str], Any] | None = eprint
) -> Any:
    with TimedScope(msg, printfn):
        return fn()
