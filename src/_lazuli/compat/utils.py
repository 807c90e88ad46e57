"""`torch_xla.utils.utils`."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

__all__ = ["SampleGenerator", "getenv_as"]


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


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    if name not in os.environ:
        return defval
    return type(int(os.environ[name]) if type is bool else os.environ[name])
