"""Threads that each run small operators alone.

PyTorch's own threads meet after every operator. When cores are oversubscribed, each meeting waits
for the system to schedule one of them, which takes a thousand times longer than the operator.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")

# With more, they would mostly wait for the GIL.
_MOST_THREADS = 8


def _work_alone() -> None:
    torch.get_num_threads()  # A thread's first use would undo the next line.
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


class Workers:
    def __enter__(self) -> Self:
        self._threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(min(self._threads, _MOST_THREADS), initializer=_work_alone)
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        # Threads that start later take the number that was set last.
        torch.set_num_threads(self._threads)

    def map(self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
        return list(self._pool.map(function, jobs))
