"""Tells all processes, at the same step, that one of them has had SIGTERM."""

import signal
from typing import Any

import torch

from _lazuli.compat import ranks

_replaced: list[Any] = []
_signals: list[int] = []
_reached_at: int | None = None


def activate() -> None:
    if not _replaced:
        _replaced.append(signal.signal(signal.SIGTERM, lambda number, _: _signals.append(number)))


def deactivate() -> None:
    global _reached_at
    _reached_at = None
    if _replaced:
        signal.signal(signal.SIGTERM, _replaced.pop() or signal.SIG_DFL)
    _signals.clear()


def is_reached(step: int) -> bool:
    """All processes call it. It holds for the first step that is asked about after the signal."""
    global _reached_at
    if not _replaced:
        raise RuntimeError("preemption is not being watched for: set chkpt_on_preemption")
    seen = len(_signals)
    anywhere = torch.tensor([seen], device="cpu")
    if ranks.world_size() > 1:
        ranks.group().allreduce([anywhere]).wait()
    if anywhere.item():
        _reached_at = step
        del _signals[:seen]
    return step == _reached_at
