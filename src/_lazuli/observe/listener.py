"""Hands each event of the runtime to those who want it."""

import contextlib
from collections.abc import Iterator

from torch._C._dynamo import eval_frame

from _lazuli import _C
from _lazuli.observe.dumps import dump
from _lazuli.observe.explanation import Explanation
from _lazuli.observe.loops import LoopWatch

loops = LoopWatch()
_watching: list[Explanation] = []


def hidden_from_dynamo(function: object) -> None:
    """The runtime may call it inside a compiled function, where Dynamo would try to trace it."""
    skip = eval_frame._FrameAction.SKIP
    code = function.__code__  # type: ignore[attr-defined]
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


def _listen(event: _C.Event) -> None:
    for explanation in list(_watching):
        explanation._add(event)
    dump(event)
    if event.first_run:
        loops.note_compile(event)


def start() -> None:
    hidden_from_dynamo(_listen)
    _C.set_listener(_listen)


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Watches all threads, and says why each trace was cut and compiled. Print the result."""
    explanation = Explanation()
    _watching.append(explanation)
    _C.add_watchers(1)
    try:
        yield explanation
    finally:
        _C.add_watchers(-1)
        _watching.remove(explanation)
        explanation._close()
